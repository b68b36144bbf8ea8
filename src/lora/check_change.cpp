#include "lora/check_change.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/text.h"
#include "lora/matrices.h"
#include "lora/module_roles.h"

namespace graft {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 24;
constexpr std::string_view kOtherModel = "Check that the adapter was trained on this model.";
constexpr std::string_view kOtherRank =
    "Check that the adapter was trained on this model, and that 'r' and 'rank_pattern' in its "
    "config are right.";
constexpr std::string_view kMismatch = "Check that the config belongs to these weights.";

// Gives the tensors of a convolution, a Conv1D or a bare tensor the module's logical shape.
void flatten(ModuleChange& change) {
  const Module& module = *change.module;
  if (module.is_conv1d() && change.weight) {
    change.weight->require_shape({module.cols, module.rows}, kOtherModel);
    change.weight = transposed(*change.weight);
  }
  if (module.shape.empty() && !module.is_bare) return;
  if (change.weight) {
    change.weight->require_shape(module.shape, kOtherModel);
    if (module.is_transposed) change.weight = transposed(*change.weight);
    change.weight->shape =
        module.is_matrix() ? Shape{module.rows, module.cols} : Shape{module.rows};
  }
  // In LoRA on a convolution, A has the module's kernel size and B has a kernel size of 1.
  const auto is_convolution = [&](const ModuleChange::Slot& slot) {
    return slot && slot->shape.size() == module.shape.size();
  };
  if (is_convolution(change.lora_a)) {
    Shape shape = module.shape;
    shape[0] = change.lora_a->shape[0];
    change.lora_a->require_shape(shape, kOtherModel);
    change.lora_a->shape = {shape[0], module.cols};
  }
  const auto drop_ones = [&](ModuleChange::Slot& slot) {
    if (!is_convolution(slot)) return;
    while (slot->shape.size() > 2 && slot->shape.back() == 1) slot->shape.pop_back();
  };
  drop_ones(change.lora_b);
  drop_ones(change.magnitude);
  if (change.magnitude && change.magnitude->shape == Shape{1, module.rows}) {
    change.magnitude->shape = {module.rows};
  }
}

void check_weight(const ModuleChange& change, const ModuleTable& model) {
  const Module& module = *change.module;
  if (!change.weight) return;
  const Shape& shape = change.weight->shape;
  if (!module.is_matrix()) return change.weight->require_shape({module.rows}, kOtherModel);
  const bool has_tokens = &module == &model.head() || is_indexed_by_token(module, model);
  const bool has_own_rows = (has_tokens || module.has_labels) && !shape.empty() && shape[0] >= 1 &&
                            shape[0] <= kMaxTokens;
  change.weight->require_shape({has_own_rows ? shape[0] : module.rows, module.cols}, kOtherModel);
}

void check_bias(ModuleChange& change) {
  if (!change.bias) return;
  change.bias->require_shape({change.rows()}, kOtherModel);
  const Module& module = *change.module;
  if (module.bias != nullptr || module.has_labels || module.is_absent()) return;
  // AutoGPTQ gave every layer a bias, whether the model has one or not.
  if (std::ranges::any_of(change.bias->to_floats(), [](float value) { return value != 0; })) {
    change.bias->fail(fmt::format("replaces a bias that the model does not have. {}", kOtherModel));
  }
  change.bias.reset();
}

void check_tokens(const ModuleChange& change, const PeftConfig& config) {
  constexpr std::string_view kField = "trainable_token_indices";
  if (!change.token_rows) {
    if (change.token_ids.empty()) return;
    config.fields().fail(
        kField,
        fmt::format("is set for '{}', but the file has no trainable_tokens_delta for it. {}",
                    change.module->name, kMismatch));
  }
  if (change.token_ids.empty())
    change.token_rows->fail(fmt::format("has no '{}' in the config. {}", kField, kMismatch));
  if (change.lora_a)
    change.token_rows->fail(
        "is for a module that has LoRA too, which PEFT cannot combine. Train only one of them "
        "there.");
  if (change.module->is_normalized) {
    change.token_rows->fail(
        "trains tokens of an embedding that the model normalizes, which PEFT then does not do. "
        "Train the whole embedding instead, in modules_to_save.",
        Fault::kUnsupported);
  }
  change.token_rows->require_shape({std::ssize(change.token_ids), change.module->cols}, kMismatch);
  for (const int id : change.token_ids) {
    if (id >= 0 && id < change.rows()) continue;
    config.fields().fail(kField, fmt::format("lists the token {}, but '{}' has {}. After resizing "
                                             "a vocabulary, save the adapter with "
                                             "save_embedding_layers=True.",
                                             id, change.module->name, change.rows()));
  }
}

// Checks a tensor that every LoRA module must have if, and only if, the config sets `flag`.
void check_extra(const ModuleChange& change, const ModuleChange::Slot& extra, int size,
                 const PeftConfig& config, std::string_view flag) {
  if (!extra) {
    if (!change.lora_a || !config.is_set(flag)) return;
    config.fields().fail(flag, fmt::format("is true, but the file lacks that tensor for '{}'. {}",
                                           printable(change.path), kMismatch));
  }
  if (!config.is_set(flag) || !change.lora_a) {
    extra->fail(
        fmt::format("needs '{}' in the config, and LoRA in its module. {}", flag, kMismatch));
  }
  extra->require_shape({size}, kOtherModel);
}

// Checks that `tensor` is a [rows, cols] matrix, or that matrix's diagonal blocks, which are then
// expanded to the full matrix.
void check_factor(StoredTensor& tensor, int rows, int cols, int num_blocks) {
  if (rows % num_blocks != 0 || cols % num_blocks != 0) {
    tensor.fail(
        fmt::format("cannot be cut into the {} blocks of 'use_bdlora'. {}", num_blocks, kMismatch));
  }
  tensor.require_shape({rows, cols / num_blocks}, kOtherRank);
  if (num_blocks > 1) tensor = block_diagonal(tensor, num_blocks);
}

// QALoRA feeds A the mean of each group of inputs, times the number of groups; this expands A to a
// plain [rank, inputs] matrix. PEFT pools only on some kinds of base layer, whatever the flag says,
// so the width of A decides whether it did.
void expand_qalora(StoredTensor& a, int rank, int inputs, const PeftConfig& config) {
  if (!config.is_set("use_qalora")) return;
  const int group_size = config.fields().get("qalora_group_size", 16);
  if (group_size < 1 || inputs % group_size != 0 || a.shape != Shape{rank, inputs / group_size})
    return;
  const int num_groups = inputs / group_size;
  a = repeat_columns(a, group_size,
                     static_cast<float>(num_groups) / static_cast<float>(group_size));
}

void check_lora(ModuleChange& change, const PeftConfig& config, const ModuleTable& model) {
  require_both_halves(change.lora_a, change.lora_b);
  if (!change.lora_a || !change.lora_b) return;
  const bool is_in_tower = !is_in_decoder(*change.module, model);
  if ((change.is_embedding() || is_in_tower) && !config.invocation_tokens().empty()) {
    change.lora_a->fail(
        fmt::format("adapts the {} in an aLoRA, which PEFT cannot switch on and off. Train it "
                    "without that module.",
                    is_in_tower ? "vision tower" : "embedding"),
        Fault::kUnsupported);
  }
  if (change.module->split && !config.invocation_tokens().empty()) {
    change.lora_a->fail(
        "adapts latent attention's up-projection in an aLoRA. graft applies that matrix to all of "
        "the cached tokens at once, so it cannot leave out those before the invocation. Train it "
        "without kv_b_proj.",
        Fault::kUnsupported);
  }
  const int rank = config.rank_of(change.path);
  const int inputs = change.is_embedding() ? change.rows() : change.module->cols;
  const int outputs = change.is_embedding() ? change.module->cols : change.rows();
  expand_qalora(*change.lora_a, rank, inputs, config);
  check_factor(*change.lora_a, rank, inputs, config.num_blocks_of_a(change.path));
  check_factor(*change.lora_b, outputs, rank, config.num_blocks_of_b(change.path));
  change.scale = config.scale_of(change.path);
}

}  // namespace

void check_change(ModuleChange& change, const PeftAdapter& adapter, const ModuleTable& model) {
  const PeftConfig& config = adapter.config;
  for (const StoredTensor* tensor : change.tensors()) {
    tensor->require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  }
  if (change.module->is_absent() && !change.weight && !change.tensors().empty()) {
    change.tensors().front()->fail(
        "is for a classification head whose weight was not saved. Train with task_type SEQ_CLS, "
        "which saves it.");
  }
  flatten(change);
  check_weight(change, model);
  check_bias(change);
  check_lora(change, config, model);
  check_extra(change, change.lora_bias, change.rows(), config, "lora_bias");
  check_extra(change, change.magnitude, change.is_embedding() ? change.module->cols : change.rows(),
              config, "use_dora");
  check_tokens(change, config);
}

}  // namespace graft
