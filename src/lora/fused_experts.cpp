#include "lora/fused_experts.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <optional>
#include <utility>

#include "base/text.h"
#include "lora/matrices.h"

namespace graft {
namespace {

using Strides = FusedTensor::Strides;

std::string_view parameter_name(const ExpertLayer& layer, bool is_gate_up) {
  if (!is_gate_up) return "down_proj";
  return layer.form.gate_up == GateUp::kNoGate ? "up_proj" : "gate_up_proj";
}

// The outputs and inputs of one expert's part of a parameter.
std::pair<int, int> sizes_of(const ExpertLayer& layer, bool is_gate_up) {
  const ExpertsForm& form = layer.form;
  if (!is_gate_up) return {form.hidden_size, form.intermediate_size};
  return {(form.gate_up == GateUp::kNoGate ? 1 : 2) * form.intermediate_size, form.hidden_size};
}

// One module's slice of a fused tensor. `first` and the strides count elements.
struct Share {
  const Module* module = nullptr;
  int rows = 0;
  int cols = 0;
  std::size_t first = 0;
  std::size_t row_stride = 0;
  std::size_t col_stride = 0;

  [[nodiscard]] std::size_t index_of(int row, int col) const {
    return first + row * row_stride + col * col_stride;
  }
};

std::vector<Share> shares_of(const FusedTensor& fused) {
  const bool has_outputs = fused.slot != &ModuleChange::lora_a;
  const bool has_inputs =
      fused.slot == &ModuleChange::lora_a || fused.slot == &ModuleChange::weight;
  const bool is_interleaved =
      has_outputs && fused.is_gate_up && fused.layer->form.gate_up == GateUp::kInterleaved;
  std::vector<Share> shares;
  std::size_t first = 0;
  const std::span<const ExpertModules> all = fused.layer->experts;
  for (const ExpertModules& expert : fused.only_expert ? all.subspan(*fused.only_expert, 1) : all) {
    const Module* module = fused.is_gate_up ? expert.gate : expert.down;
    Share share{module,
                has_outputs ? module->rows : fused.rank,
                has_inputs ? module->cols : fused.rank,
                first,
                fused.strides.row * (is_interleaved ? 2 : 1),
                fused.strides.col};
    shares.push_back(share);
    first += fused.strides.expert;
    if (!fused.is_gate_up || expert.up == nullptr) continue;
    share.module = expert.up;
    if (has_outputs) share.first += fused.strides.row * (is_interleaved ? 1 : share.rows);
    shares.push_back(share);
  }
  return shares;
}

StoredTensor gather(const FusedTensor& fused, const Share& share) {
  StoredTensor tensor = fused.stored;
  tensor.shape = {share.rows};
  if (fused.slot != &ModuleChange::bias) tensor.shape.push_back(share.cols);
  const std::size_t size = size_of(tensor.dtype);
  const std::size_t num_bytes = product(share.rows, share.cols, size);
  if (share.col_stride == 1 && share.row_stride == product(share.cols)) {
    tensor.bytes = tensor.bytes.subspan(share.first * size, num_bytes);
    return tensor;
  }
  std::vector<std::byte> bytes(num_bytes);
  std::byte* out = bytes.data();
  for (int row = 0; row < share.rows; ++row) {
    for (int col = 0; col < share.cols; ++col, out += size) {
      const std::byte* value = &tensor.bytes[share.index_of(row, col) * size];
      if (size == 2) {
        std::memcpy(out, value, 2);
      } else {
        std::memcpy(out, value, 4);
      }
    }
  }
  tensor.file = FileBytes::adopt(tensor.file->name(), std::move(bytes));
  tensor.bytes = tensor.file->bytes();
  return tensor;
}

// `path` is as in ModuleChange.
void split(FusedTensor fused, const std::string& path, PeftAdapter& adapter) {
  fused.stored.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  for (const Share& share : shares_of(fused)) {
    ModuleChange& change = adapter.change_of(*share.module);
    if (const ModuleChange::Slot& other = change.*fused.slot) refuse_conflict(fused.stored, *other);
    change.*fused.slot = gather(fused, share);
    change.path = path;
  }
  adapter.fused.push_back(std::move(fused));
}

// What the shapes of a wrapper's A and B reveal about the adapted parameter.
struct Reading {
  bool is_gate_up = false;
  // Whether A spans the outputs and B the inputs. Unset if the matrix is square.
  std::optional<bool> is_swapped;
};

Reading read_shapes(const FusedLora& lora) {
  require_both_halves(lora.a, lora.b);
  const StoredTensor& a = lora.a.value();
  const StoredTensor& b = lora.b.value();
  for (const bool is_gate_up : {true, false}) {
    if (a.shape.size() != 2 || b.shape.size() != 2) break;
    const auto [outputs, inputs] = sizes_of(*lora.layer, is_gate_up);
    const bool is_plain = b.shape[0] == outputs && a.shape[1] == inputs;
    const bool is_swapped = b.shape[0] == inputs && a.shape[1] == outputs;
    if (is_plain && is_swapped) return {is_gate_up};
    if (is_plain || is_swapped) return {is_gate_up, is_swapped};
  }
  const auto [hidden, width] = sizes_of(*lora.layer, false);
  a.fail(fmt::format("has shape {} and its lora_B {}, which fit neither gate_up_proj nor down_proj "
                     "of experts that are {} wide with {} inputs. Check that the adapter was "
                     "trained on this model.",
                     format_shape(a.shape), format_shape(b.shape), width, hidden),
         Fault::kConfigMismatch);
}

// Before 0.19, PEFT assumed that a fused parameter is [experts, inputs, outputs]; since then it
// assumes [experts, outputs, inputs] unless told otherwise. Builds called "0.18.2.dev0" exist with
// either behaviour.
bool is_swapped_by_version(const FusedLora& lora, const PeftConfig& config) {
  const FusedOrder order = lora.layer->form.order;
  if (order == FusedOrder::kDeclaredInputsFirst) return false;
  const std::string version = config.text_of("peft_version");
  int major = 0;
  int minor = 0;
  // NOLINTNEXTLINE(cert-err34-c): the fields are too short to overflow
  if (std::sscanf(version.c_str(), "%4d.%4d", &major, &minor) != 2 ||
      version.starts_with("0.18.2.dev")) {
    config.fields().fail(
        "peft_version",
        fmt::format("does not tell whether PEFT 0.19 or later trained '{}', and nor do the shapes, "
                    "which are square. Earlier versions stored the transpose. Set it to \"0.18.1\" "
                    "or \"0.19.0\".",
                    printable(lora.path)));
  }
  const bool takes_inputs_first = major == 0 && minor < 19;
  return takes_inputs_first != (order == FusedOrder::kInputsFirst);
}

// Without a gate, up_proj's shape is the transpose of down_proj's, so a LoRA's shapes fit both.
// PEFT wraps up_proj first, which makes it the inner wrapper if both are adapted.
Reading read_ungated(const FusedLora& lora, const PeftConfig& config) {
  const auto is_targeted = [&](std::string_view name) {
    return config.targets_parameter(fmt::format("{}.{}", lora.path, name));
  };
  const bool is_up = lora.is_nested || (is_targeted("up_proj") && !is_targeted("down_proj"));
  const Reading as_up = read_shapes(lora);
  if (!as_up.is_swapped) return {is_up};
  return {is_up, *as_up.is_swapped == is_up};
}

Reading read_wrapper(const FusedLora& lora, const PeftConfig& config) {
  return lora.layer->form.gate_up == GateUp::kNoGate ? read_ungated(lora, config)
                                                     : read_shapes(lora);
}

// Unsloth records the layout for the adapter, or for each parameter.
std::optional<std::string> recorded_layout(const Config& fields, std::string_view parameter) {
  std::optional<Config> holder = fields.child("unsloth_fused_expert_lora");
  if (holder) holder = holder->child("parameters");
  if (holder) holder = holder->child(parameter);
  if (!holder || !holder->has("lora_B_layout")) holder = fields;
  auto layout = holder->find<std::string>("lora_B_layout");
  if (layout && *layout != kRankMajor && *layout != kGroupedByExpert) {
    holder->fail("lora_B_layout", fmt::format("is '{}', where {} or {} is expected. Correct it.",
                                              printable(*layout), kRankMajor, kGroupedByExpert));
  }
  return layout;
}

bool is_grouped(const Config& fields, std::string_view parameter, std::string_view chosen) {
  if (const auto layout = recorded_layout(fields, parameter)) return *layout == kGroupedByExpert;
  const bool is_by_unsloth =
      fields.has("unsloth_fixed") ||
      (fields.is_object("auto_mapping") && fields.child("auto_mapping")->has("unsloth_fixed"));
  if (chosen.empty() && is_by_unsloth) {
    fields.fail("lora_B_layout",
                fmt::format("is missing from an adapter for experts that Unsloth saved, and the "
                            "tensors do not show which of its two layouts they are in. If it was "
                            "trained before 17 September 2026, set that field or "
                            "--expert-lora-layout to {}, and otherwise to {}.",
                            kGroupedByExpert, kRankMajor));
  }
  return chosen == kGroupedByExpert;
}

}  // namespace

void split_fused_loras(const std::vector<FusedLora>& loras, std::string_view layout,
                       PeftAdapter& adapter) {
  // One version of PEFT wrote every pair, so a non-square pair settles the square ones' order.
  std::optional<bool> are_swapped;
  for (const FusedLora& lora : loras) {
    if (const auto is_swapped = read_wrapper(lora, adapter.config).is_swapped)
      are_swapped = is_swapped;
  }
  for (const FusedLora& lora : loras) {
    const Reading reading = read_wrapper(lora, adapter.config);
    if (!are_swapped) are_swapped = is_swapped_by_version(lora, adapter.config);
    const std::string_view parameter = parameter_name(*lora.layer, reading.is_gate_up);
    const std::string path = fmt::format("{}.{}", lora.path, parameter);
    const int rank = adapter.config.rank_of(path);
    const std::size_t num_experts = lora.layer->experts.size();
    const std::size_t total_rank = product(num_experts, rank);
    const StoredTensor& a = lora.a.value();
    const StoredTensor& b = lora.b.value();
    const std::string remedy = fmt::format(
        "That is for {} experts of rank {}. Check that the adapter was trained on this model, and "
        "that 'r' and 'rank_pattern' in its config are right.",
        num_experts, rank);
    a.require_shape({static_cast<std::int64_t>(total_rank), a.shape[1]}, remedy);
    b.require_shape({b.shape[0], static_cast<std::int64_t>(total_rank)}, remedy);

    Strides of_a = {product(rank, a.shape[1]), product(a.shape[1]), 1};
    Strides of_b = {1, total_rank, num_experts};
    // At LoRA rank 1 the two layouts are the same.
    if (rank > 1 && is_grouped(adapter.config.fields(), parameter, layout)) {
      of_b = {product(rank), total_rank, 1};
    }
    auto slot_of_a = &ModuleChange::lora_a;
    auto slot_of_b = &ModuleChange::lora_b;
    if (reading.is_swapped.value_or(*are_swapped)) {
      std::swap(slot_of_a, slot_of_b);
      std::swap(of_a.row, of_a.col);
      std::swap(of_b.row, of_b.col);
    }
    split({a, lora.layer, reading.is_gate_up, slot_of_a, of_a, rank}, path, adapter);
    split({b, lora.layer, reading.is_gate_up, slot_of_b, of_b, rank}, path, adapter);
  }
}

bool split_fused_parameter(const StoredTensor& tensor, const ExpertLayer& layer,
                           const std::string& path, std::string_view parameter,
                           PeftAdapter& adapter) {
  constexpr std::string_view kBias = "_bias";
  const bool is_bias = parameter.ends_with(kBias);
  if (is_bias) parameter.remove_suffix(kBias.size());
  const bool is_gate_up = parameter == parameter_name(layer, true);
  if (!is_gate_up && parameter != parameter_name(layer, false)) return false;
  const auto [outputs, inputs] = sizes_of(layer, is_gate_up);
  Shape shape = {layer.form.num_experts, outputs, inputs};
  Strides strides = {product(outputs, inputs), product(inputs), 1};
  if (is_bias) {
    shape.pop_back();
    strides = {product(outputs), 1, 1};
  } else if (layer.form.order != FusedOrder::kOutputsFirst) {
    std::swap(shape[1], shape[2]);
    strides = {strides.expert, 1, product(outputs)};
  }
  tensor.require_shape(shape, "Check that the adapter was trained on this model.");
  split(
      {tensor, &layer, is_gate_up, is_bias ? &ModuleChange::bias : &ModuleChange::weight, strides},
      fmt::format("{}.{}", path, parameter), adapter);
  return true;
}

void split_gate_up_lora(const StoredTensor& tensor, const ExpertLayer& layer, int expert,
                        const std::string& path, bool is_a, PeftAdapter& adapter) {
  const int rank = adapter.config.rank_of(path);
  const auto [outputs, inputs] = sizes_of(layer, true);
  tensor.require_shape(is_a ? Shape{rank, inputs} : Shape{outputs, rank},
                       "Check that the adapter was trained on this model, and that 'r' and "
                       "'rank_pattern' in its config are right.");
  split({tensor,
         &layer,
         true,
         is_a ? &ModuleChange::lora_a : &ModuleChange::lora_b,
         {0, product(tensor.shape[1]), 1},
         rank,
         expert},
        path, adapter);
}

StoredTensor join(const FusedTensor& fused, const PeftAdapter& adapter) {
  std::vector<float> values(fused.stored.num_elements());
  for (const Share& share : shares_of(fused)) {
    const ModuleChange::Slot& slot = adapter.changes.at(share.module->id).*fused.slot;
    if (!slot) continue;  // a bias of zeros that the model lacks
    const std::vector<float> own = slot->to_floats();
    for (int row = 0; row < share.rows; ++row) {
      for (int col = 0; col < share.cols; ++col) {
        values[share.index_of(row, col)] = own[product(row, share.cols) + col];
      }
    }
  }
  return with_values(fused.stored, fused.stored.shape, values);
}

}  // namespace graft
