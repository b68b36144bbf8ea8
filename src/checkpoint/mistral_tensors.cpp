#include "checkpoint/mistral_tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <span>

#include "base/arithmetic.h"
#include "checkpoint/arrangement.h"
#include "checkpoint/module_names.h"

namespace graft {
namespace {

// One or more whole words of a name, with a dot on each side.
struct MistralWords {
  std::string_view stored;
  std::string_view usual;
};

constexpr auto kMistralRoots = std::to_array<MistralWords>({
    {".tok_embeddings.", ".model.embed_tokens."},
    {".layers.", ".model.layers."},
    {".norm.", ".model.norm."},
    {".output.", ".lm_head."},
    {".vision_encoder.", ".vision_tower."},
    {".pre_mm_projector_norm.", ".multi_modal_projector.norm."},
    {".patch_merger.", ".multi_modal_projector.patch_merger."},
    {".vision_language_adapter.w_in.", ".multi_modal_projector.linear_1."},
    {".vision_language_adapter.w_out.", ".multi_modal_projector.linear_2."},
});

constexpr auto kMistralDecoderWords = std::to_array<MistralWords>({
    {".attention.", ".self_attn."},
    {".attention_norm.", ".input_layernorm."},
    {".ffn_norm.", ".post_attention_layernorm."},
    {".feed_forward.", ".mlp."},
    {".q_fake_quantizer.qscale_act.", ".q_scale."},
    {".k_fake_quantizer.qscale_act.", ".k_scale."},
    {".v_fake_quantizer.qscale_act.", ".v_scale."},
    {".kv_fake_quantizer.qscale_act.", ".kv_scale."},
});

constexpr auto kMistralLinearWords = std::to_array<MistralWords>({
    {".wq.", ".q_proj."},
    {".wk.", ".k_proj."},
    {".wv.", ".v_proj."},
    {".wo.", ".o_proj."},
    {".w1.", ".gate_proj."},
    {".w2.", ".down_proj."},
    {".w3.", ".up_proj."},
    {".qscale_weight.", ".weight_scale."},
    {".qscale_act.", ".input_scale."},
});

// Respells a name from one column of the tables to the other.
std::string translated(std::string_view name, std::string_view MistralWords::*from,
                       std::string_view MistralWords::*to) {
  std::string text = fmt::format(".{}.", name);
  const auto replace = [&](std::span<const MistralWords> table, std::size_t last_start) {
    for (const MistralWords& words : table) {
      const std::size_t at = text.find(words.*from);
      if (at < last_start) text.replace(at, (words.*from).size(), words.*to);
    }
  };
  const bool is_in_tower = name.starts_with("vision_");
  replace(kMistralRoots, 1);
  if (!is_in_tower) replace(kMistralDecoderWords, std::string::npos);
  replace(kMistralLinearWords, std::string::npos);
  return text.substr(1, text.size() - 2);
}

struct RotatedHeads {
  int count;
  std::int64_t size;
};

RotatedHeads heads_in(const Config& config, bool are_keys) {
  const int num_heads = config.require<int>("num_attention_heads");
  const int size = config.require<int>("hidden_size") / std::max(num_heads, 1);
  return {are_keys ? config.find<int>("num_key_value_heads").value_or(num_heads) : num_heads,
          config.find<int>("head_dim").value_or(size)};
}

// `tensor` belongs to a q_proj or a k_proj.
StoredTensor with_halved_heads(const StoredTensor& tensor, RotatedHeads heads) {
  constexpr std::array<std::string_view, 4> kByRow = {"weight", "weight_packed", "weight_scale",
                                                      "bias"};
  constexpr std::int64_t kBlockRows = 128;
  const std::string_view leaf = leaf_of(tensor.name);
  if (tensor.num_elements() <= 1 || leaf == "weight_shape" || leaf == "weight_g_idx") return tensor;
  const std::int64_t rows = heads.count * heads.size;
  if (leaf == "weight_scale" && heads.size > 0 && kBlockRows % heads.size == 0 &&
      tensor.shape[0] == ceil_div(rows, kBlockRows)) {
    return tensor;  // a block of FP8 holds whole heads
  }
  if (std::ranges::count(kByRow, leaf) == 0) {
    tensor.fail(
        "is in a format whose rows graft cannot move from Mistral's order to Hugging Face's. Use "
        "the model's Hugging Face files.",
        Fault::kUnsupported);
  }
  // An empty order is refused as a misfit.
  return reorder_rows(tensor,
                      tensor.shape[0] == rows ? paired_rows_order(rows, heads.count) : Order());
}

}  // namespace

bool has_mistral_names(const std::vector<StoredTensor>& tensors) {
  return std::ranges::count(tensors, "tok_embeddings.weight", &StoredTensor::name) > 0 ||
         std::ranges::count(tensors, "layers.0.attention_norm.weight", &StoredTensor::name) > 0;
}

std::unique_ptr<Ledger> ledger_of_mistral(std::string source, std::vector<StoredTensor> tensors,
                                          const Config& config, bool has_values) {
  const Config decoder = config.child("text_config").value_or(config);
  const std::optional<Config> tower = config.child("vision_config");
  for (StoredTensor& tensor : tensors) {
    tensor.former_name = std::string(tensor.stored_name());
    tensor.name = translated(tensor.name, &MistralWords::stored, &MistralWords::usual);
    const bool is_in_tower = tensor.name.starts_with("vision_tower.");
    const std::string_view module = leaf_of(parent_of(tensor.name));
    if ((module == "q_proj" || module == "k_proj") && (tower || !is_in_tower)) {
      tensor = with_halved_heads(
          tensor, heads_in(is_in_tower ? tower.value() : decoder, module == "k_proj"));
    }
  }
  auto ledger = std::make_unique<Ledger>(
      std::move(source), std::move(tensors), has_values, [](std::string_view name) {
        return translated(name, &MistralWords::usual, &MistralWords::stored);
      });
  if (tower) return ledger;
  for (const char* tree : {"vision_tower.", "multi_modal_projector."}) {
    for (const StoredTensor* tensor : ledger->with_prefix(tree)) {
      ledger->skip(tensor->name,
                   "graft runs Pixtral's tower only with a patch merger, so images are refused");
    }
  }
  return ledger;
}

}  // namespace graft
