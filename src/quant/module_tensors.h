#pragma once

#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/ledger.h"
#include "quant/weight_reader.h"

namespace graft {

// Under Format::Fusing::kAllExperts a module's tensors hold `count` matrices. `index` selects one.
struct Stack {
  int index = 0;
  int count = 1;
};

// The tensors of one module while it is being read, named by what follows the module's name:
// "qweight" for "model.layers.0.mlp.up_proj.qweight". Every failure is a CheckpointError.
class ModuleTensors {
 public:
  ModuleTensors(const ModuleSpec& spec, Ledger& ledger, Stack stack = {});

  [[nodiscard]] const ModuleSpec& spec() const { return spec_; }
  [[nodiscard]] Stack stack() const { return stack_; }
  [[nodiscard]] int rows() const { return spec_.rows; }
  [[nodiscard]] int cols() const { return spec_.cols; }

  // What the config says that the module is, such as "AWQ 4-bit, groups of 128". Errors quote it.
  void expect_format(std::string format) { format_ = std::move(format); }
  [[nodiscard]] const std::string& format() const { return format_; }

  // Looks a tensor up without marking it as used.
  [[nodiscard]] const StoredTensor* find(std::string_view suffix) const;

  const StoredTensor& take(std::string_view suffix, std::initializer_list<DType> dtypes);
  const StoredTensor& take(std::string_view suffix, std::initializer_list<DType> dtypes,
                           const Shape& shape);
  void require_shape(const StoredTensor& tensor, const Shape& shape) const;

  // See Ledger::skip.
  void skip(std::string_view suffix, std::string_view reason);
  // Excludes a tensor from first_unused(), for the caller to take or skip in the ledger.
  void pass_over(std::string_view suffix);

  // The first tensor that was not taken, skipped or passed over, if any.
  [[nodiscard]] const StoredTensor* first_unused() const;

  // Throws "<source>: '<module>' <problem>".
  [[noreturn]] void fail(std::string_view problem, Fault fault = Fault::kConfigMismatch) const;

 private:
  [[nodiscard]] std::string full_name(std::string_view suffix) const;
  [[nodiscard]] std::string remedy() const;

  const ModuleSpec& spec_;
  Ledger& ledger_;
  Stack stack_;
  std::string format_;
  std::vector<const StoredTensor*> handled_;
};

}  // namespace graft
