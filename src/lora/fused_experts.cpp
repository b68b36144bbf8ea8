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

std::string_view parameter_name(bool is_gate_up) {
  return is_gate_up ? "gate_up_proj" : "down_proj";
}

// The outputs and inputs of one expert's part of a parameter.
std::pair<int, int> sizes_of(const std::vector<ExpertModules>& experts, bool is_gate_up) {
  const ExpertModules& first = experts.front();
  return is_gate_up ? std::pair(2 * first.gate->rows, first.gate->cols)
                    : std::pair(first.down->rows, first.down->cols);
}

// Calls visit(module, shape of the module's slice, index of the slice's first value).
template <class Visit>
void for_each_share(const FusedTensor& fused, const Visit& visit) {
  const bool has_outputs = fused.slot != &ModuleChange::lora_a;
  const bool has_inputs = fused.slot != &ModuleChange::lora_b;
  std::size_t first = 0;
  for (const ExpertModules& expert : *fused.experts) {
    const Module& module = fused.is_gate_up ? *expert.gate : *expert.down;
    const Shape shape = {has_outputs ? module.rows : fused.rank,
                         has_inputs ? module.cols : fused.rank};
    visit(module, shape, first);
    if (fused.is_gate_up) {
      visit(*expert.up, shape, first + (has_outputs ? module.rows * fused.strides.row : 0));
    }
    first += fused.strides.expert;
  }
}

StoredTensor gather(const FusedTensor& fused, const Shape& shape, std::size_t first) {
  StoredTensor share = fused.stored;
  share.shape = shape;
  const std::size_t size = size_of(share.dtype);
  const std::size_t num_bytes = product(shape[0], shape[1], size);
  const Strides& strides = fused.strides;
  if (strides.col == 1 && strides.row == product(shape[1])) {
    share.bytes = share.bytes.subspan(first * size, num_bytes);
    return share;
  }
  std::vector<std::byte> bytes(num_bytes);
  std::byte* out = bytes.data();
  for (std::int64_t row = 0; row < shape[0]; ++row) {
    for (std::int64_t col = 0; col < shape[1]; ++col, out += size) {
      const std::byte* value = &share.bytes[(first + row * strides.row + col * strides.col) * size];
      if (size == 2) {
        std::memcpy(out, value, 2);
      } else {
        std::memcpy(out, value, 4);
      }
    }
  }
  share.file = FileBytes::adopt(share.file->name(), std::move(bytes));
  share.bytes = share.file->bytes();
  return share;
}

void split(FusedTensor fused, const std::string& path, PeftAdapter& adapter) {
  fused.stored.require_dtype({DType::kBF16, DType::kF16, DType::kF32});
  for_each_share(fused, [&](const Module& module, const Shape& shape, std::size_t first) {
    ModuleChange& change = adapter.change_of(module);
    if (const ModuleChange::Slot& other = change.*fused.slot) refuse_conflict(fused.stored, *other);
    change.*fused.slot = gather(fused, shape, first);
    change.path = fmt::format("{}.{}", path, parameter_name(fused.is_gate_up));
  });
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
    const auto [outputs, inputs] = sizes_of(*lora.experts, is_gate_up);
    const bool is_plain = b.shape[0] == outputs && a.shape[1] == inputs;
    const bool is_swapped = b.shape[0] == inputs && a.shape[1] == outputs;
    if (is_plain && is_swapped) return {is_gate_up};
    if (is_plain || is_swapped) return {is_gate_up, is_swapped};
  }
  const auto [hidden, width] = sizes_of(*lora.experts, false);
  a.fail(fmt::format("has shape {} and its lora_B {}, which fit neither gate_up_proj nor down_proj "
                     "of experts that are {} wide with {} inputs. Check that the adapter was "
                     "trained on this model.",
                     format_shape(a.shape), format_shape(b.shape), width, hidden),
         Fault::kConfigMismatch);
}

// Before 0.19, PEFT assumed that a fused parameter is [experts, inputs, outputs]; since then it
// assumes [experts, outputs, inputs]. Builds called "0.18.2.dev0" exist with either behaviour.
bool is_swapped_by_version(const FusedLora& lora, const PeftConfig& config) {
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
  return takes_inputs_first != lora.experts->front().gate->is_transposed;
}

// Unsloth records the layout for the adapter, or for each parameter.
std::optional<std::string> recorded_layout(const Config& fields, bool is_gate_up) {
  std::optional<Config> holder = fields.child("unsloth_fused_expert_lora");
  if (holder) holder = holder->child("parameters");
  if (holder) holder = holder->child(parameter_name(is_gate_up));
  if (!holder || !holder->has("lora_B_layout")) holder = fields;
  auto layout = holder->find<std::string>("lora_B_layout");
  if (layout && *layout != kRankMajor && *layout != kGroupedByExpert) {
    holder->fail("lora_B_layout", fmt::format("is '{}', where {} or {} is expected. Correct it.",
                                              printable(*layout), kRankMajor, kGroupedByExpert));
  }
  return layout;
}

bool is_grouped(const Config& fields, bool is_gate_up, std::string_view chosen) {
  if (const auto layout = recorded_layout(fields, is_gate_up)) return *layout == kGroupedByExpert;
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
    if (const auto is_swapped = read_shapes(lora).is_swapped) are_swapped = is_swapped;
  }
  for (const FusedLora& lora : loras) {
    const Reading reading = read_shapes(lora);
    if (!are_swapped) are_swapped = is_swapped_by_version(lora, adapter.config);
    const int rank =
        adapter.config.rank_of(fmt::format("{}.{}", lora.path, parameter_name(reading.is_gate_up)));
    const std::size_t num_experts = lora.experts->size();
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
    if (rank > 1 && is_grouped(adapter.config.fields(), reading.is_gate_up, layout)) {
      of_b = {product(rank), total_rank, 1};
    }
    auto slot_of_a = &ModuleChange::lora_a;
    auto slot_of_b = &ModuleChange::lora_b;
    if (reading.is_swapped.value_or(*are_swapped)) {
      std::swap(slot_of_a, slot_of_b);
      std::swap(of_a.row, of_a.col);
      std::swap(of_b.row, of_b.col);
    }
    split({a, lora.experts, reading.is_gate_up, slot_of_a, of_a, rank}, lora.path, adapter);
    split({b, lora.experts, reading.is_gate_up, slot_of_b, of_b, rank}, lora.path, adapter);
  }
}

void split_fused_weight(const StoredTensor& tensor, const std::vector<ExpertModules>& experts,
                        const std::string& path, bool is_gate_up, PeftAdapter& adapter) {
  const auto [outputs, inputs] = sizes_of(experts, is_gate_up);
  Shape shape = {std::ssize(experts), outputs, inputs};
  Strides strides = {product(outputs, inputs), product(inputs), 1};
  if (experts.front().gate->is_transposed) {
    std::swap(shape[1], shape[2]);
    strides = {strides.expert, 1, product(outputs)};
  }
  tensor.require_shape(shape, "Check that the adapter was trained on this model.");
  split({tensor, &experts, is_gate_up, &ModuleChange::weight, strides}, path, adapter);
}

StoredTensor join(const FusedTensor& fused, const PeftAdapter& adapter) {
  std::vector<float> values(fused.stored.num_elements());
  for_each_share(fused, [&](const Module& module, const Shape& shape, std::size_t first) {
    const std::vector<float> share = (adapter.changes.at(module.id).*fused.slot)->to_floats();
    for (std::int64_t row = 0; row < shape[0]; ++row) {
      for (std::int64_t col = 0; col < shape[1]; ++col) {
        values[first + row * fused.strides.row + col * fused.strides.col] =
            share[row * shape[1] + col];
      }
    }
  });
  return with_values(fused.stored, fused.stored.shape, values);
}

}  // namespace graft
