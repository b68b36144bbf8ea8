#include "support/files.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "checkpoint/json.h"
#include "checkpoint/safetensors.h"

namespace graft::test {

namespace fs = std::filesystem;

// The variable is for tests that were built on another machine.
fs::path fixture(std::string_view relative) {
  const char* moved = std::getenv("GRAFT_FIXTURES");
  return fs::path(moved != nullptr ? moved : GRAFT_FIXTURES) / relative;
}

TempFolder::TempFolder() {
  std::string name = (fs::temp_directory_path() / "graft-test-XXXXXX").string();
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make a temporary folder");
  path_ = name;
}

TempFolder::TempFolder(std::string_view fixture_folder) : TempFolder() {
  fs::copy(fixture(fixture_folder), path_, fs::copy_options::recursive);
}

TempFolder::~TempFolder() {
  std::error_code error;
  fs::remove_all(path_, error);
}

std::string TempFolder::read(std::string_view file) const {
  std::ifstream stream(path_ / file, std::ios::binary);
  return {std::istreambuf_iterator<char>(stream), {}};
}

void TempFolder::write(std::string_view file, std::string_view contents) const {
  fs::create_directories((path_ / file).parent_path());
  fs::remove(path_ / file);  // leaves any mapping of the old file intact
  std::ofstream(path_ / file, std::ios::binary) << contents;
}

void TempFolder::patch_json(std::string_view file, std::string_view patch) const {
  Json value = Json::parse(read(file));
  value.merge_patch(Json::parse(patch));
  write(file, value.dump());
}

void TempFolder::write_tensors(std::string_view file,
                               const std::vector<StoredTensor>& tensors) const {
  Json header = Json::object();
  std::string data;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", name_of(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {data.size(), data.size() + tensor.bytes.size()}}};
    data.append(reinterpret_cast<const char*>(tensor.bytes.data()), tensor.bytes.size());
  }
  const std::string text = header.dump();
  const std::uint64_t length = text.size();
  write(file, std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data);
}

void TempFolder::edit_tensors(std::string_view file,
                              const std::function<void(std::vector<StoredTensor>&)>& edit) const {
  auto tensors = read_safetensors(FileBytes::read(path_ / file));
  edit(tensors);
  write_tensors(file, tensors);
}

StoredTensor make_tensor(std::string name, DType dtype, Shape shape,
                         std::span<const std::byte> bytes) {
  auto file = FileBytes::adopt("test.safetensors", {bytes.begin(), bytes.end()});
  return {std::move(name), dtype, std::move(shape), file->bytes(), file};
}

StoredTensor& tensor_named(std::vector<StoredTensor>& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &StoredTensor::name);
  if (found == tensors.end()) throw std::out_of_range("no tensor " + std::string(name));
  return *found;
}

}  // namespace graft::test
