#include "quant/module_tensors.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {

ModuleTensors::ModuleTensors(const ModuleSpec& spec, Ledger& ledger, Stack stack)
    : spec_(spec), ledger_(ledger), stack_(stack) {}

std::string ModuleTensors::full_name(std::string_view suffix) const {
  return fmt::format("{}.{}", spec_.name, suffix);
}

std::string ModuleTensors::remedy() const {
  return fmt::format(
      "By the config, this module has {} outputs and {} inputs{}. Check that the config "
      "belongs to these weights, and that every file is there.",
      rows(), cols(), format_.empty() ? "" : ", and is " + format_);
}

const StoredTensor* ModuleTensors::find(std::string_view suffix) const {
  return ledger_.find(full_name(suffix));
}

const StoredTensor& ModuleTensors::take(std::string_view suffix,
                                        std::initializer_list<DType> dtypes) {
  const std::string name = full_name(suffix);
  const StoredTensor* tensor = ledger_.take_if_present(name);
  if (tensor == nullptr) ledger_.fail_missing(name, remedy());
  handled_.push_back(tensor);
  if (std::ranges::find(dtypes, tensor->dtype) == dtypes.end()) {
    std::string expected;
    for (const DType dtype : dtypes) {
      expected += fmt::format("{}{}", expected.empty() ? "" : " or ", name_of(dtype));
    }
    tensor->fail(fmt::format("has type {}, but {} is expected. {}", name_of(tensor->dtype),
                             expected, remedy()),
                 Fault::kConfigMismatch);
  }
  return *tensor;
}

const StoredTensor& ModuleTensors::take(std::string_view suffix,
                                        std::initializer_list<DType> dtypes, const Shape& shape) {
  const StoredTensor& tensor = take(suffix, dtypes);
  require_shape(tensor, shape);
  return tensor;
}

void ModuleTensors::require_shape(const StoredTensor& tensor, const Shape& shape) const {
  if (tensor.value_shape() != shape) tensor.require_shape(shape, remedy());
}

void ModuleTensors::skip(std::string_view suffix, std::string_view reason) {
  ledger_.skip(full_name(suffix), reason);
  pass_over(suffix);
}

void ModuleTensors::pass_over(std::string_view suffix) {
  if (const StoredTensor* tensor = find(suffix)) handled_.push_back(tensor);
}

const StoredTensor* ModuleTensors::first_unused() const {
  for (const StoredTensor* tensor : ledger_.with_prefix(full_name(""))) {
    if (std::ranges::find(handled_, tensor) == handled_.end()) return tensor;
  }
  return nullptr;
}

void ModuleTensors::fail(std::string_view problem, Fault fault) const {
  throw CheckpointError(
      fault, spec_.name,
      fmt::format("{}: '{}' {}", ledger_.source(), printable(spec_.name), problem));
}

}  // namespace graft
