// The binding of a GGUF file's metadata, from which the Python package builds the tokenizer.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <span>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/file.h"
#include "gil.h"
#include "graft/errors.h"

namespace graft {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

nb::object checked(PyObject* made) {
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

// None if the key is absent. Bytes that are not UTF-8 become U+FFFD.
nb::object metadata_value(const GgufFile& file, std::string_view key) {
  using Type = GgufValue::Type;
  const auto found = file.metadata().find(key);
  if (found == file.metadata().end()) return nb::none();
  const GgufValue& value = found->second;
  nb::list items;
  for (const std::string_view text : value.texts()) {
    items.append(checked(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace")));
  }
  for (const double number : value.numbers()) {
    if (value.type == Type::kBool) {
      items.append(number != 0);
    } else if (value.type == Type::kF32 || value.type == Type::kF64) {
      items.append(number);
    } else {
      items.append(checked(PyLong_FromDouble(number)));
    }
  }
  return value.is_array ? nb::object(items) : nb::object(items[0]);
}

bool is_cut_header(const nb::bytes& start) {
  const std::span bytes(static_cast<const std::byte*>(start.data()), start.size());
  try {
    const GgufFile file(FileBytes::adopt("header", {bytes.begin(), bytes.end()}));
    return false;
  } catch (const CheckpointError& error) {
    return error.fault() == Fault::kTruncatedFile;
  }
}

std::string model_type_of(const std::filesystem::path& path) {
  return open_checkpoint({.model = path, .has_values = false})
      .config.require<std::string>("model_type");
}

}  // namespace

void bind_gguf(nanobind::module_& module) {
  nb::class_<GgufFile>(module, "GgufHeader")
      .def(
          "__init__",
          [](GgufFile* file, const std::filesystem::path& path) {
            new (file) GgufFile(FileBytes::map(path));
          },
          "path"_a, ReleaseGil())
      .def("get", metadata_value, "key"_a);
  module.def("is_cut_gguf_header", is_cut_header, "start"_a);
  module.def("model_type_of", model_type_of, "model"_a, ReleaseGil());
}

}  // namespace graft
