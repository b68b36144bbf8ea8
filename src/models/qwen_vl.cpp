#include "models/families.h"
#include "models/mixtures.h"
#include "models/mrope.h"

// The decoders of Qwen-VL: Qwen2's and Qwen3's, with M-RoPE and defaults of their own.

namespace graft {
namespace {

void read_sectioned_rope(DecoderBuilder& decoder) {
  const Config rope = find_rope_object(decoder.parts.config);
  // Published configs call the default kind "mrope".
  const bool is_plain =
      rope.find<std::string>(rope.has("rope_type") ? "rope_type" : "type") == "mrope";
  RopeConfig& read = decoder.spec.ropes.emplace_back(decoder.rope_from(
      is_plain ? rope.patched(R"({"rope_type": "default"})", "M-RoPE") : rope, {.theta = 1e6}));
  read.axes = read_sectioned_axes(rope, static_cast<int>(read.frequencies.size()), {16, 24, 24});
}

template <class MakeMlp>
DecoderSpec finish_qwen3_vl(DecoderBuilder& decoder, const MakeMlp& make_mlp) {
  decoder.read_rope({.theta = 5e5});
  RopeConfig& rope = decoder.spec.ropes.front();
  rope.axes = read_interleaved_axes(find_rope_object(decoder.parts.config),
                                    static_cast<int>(rope.frequencies.size()), {24, 20, 20});
  decoder.read_attention_bias();
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({decoder.self_attn(index).normalize_heads(decoder.spec.norm).rotate().build(),
                       make_mlp(index)});
  }
  return std::move(decoder.spec);
}

// Fused experts are published inputs first, but transformers 5 saves them outputs first, and only
// their shapes tell: gate_up_proj and down_proj cannot both be square.
FusedOrder find_fused_order(const WeightScope& experts, const ExpertsForm& form) {
  const Ledger& ledger = experts.table->ledger();
  const int gate_up_size = 2 * form.intermediate_size;
  const auto ends_in_outputs = [&](const char* name, int outputs) {
    const StoredTensor* fused = ledger.find((experts / name).name);
    return fused != nullptr && fused->shape.size() == 3 && fused->shape[1] != outputs &&
           fused->shape[2] == outputs;
  };
  // Quantizers store experts one by one. Rebasing then reads the published original.
  const bool is_from_published = ledger.has_module((experts / 0).name) &&
                                 form.hidden_size != gate_up_size &&
                                 form.hidden_size != form.intermediate_size;
  return is_from_published || ends_in_outputs("gate_up_proj", gate_up_size) ||
                 ends_in_outputs("down_proj", form.hidden_size)
             ? FusedOrder::kInputsFirst
             : FusedOrder::kOutputsFirst;
}

}  // namespace

DecoderSpec make_qwen2_vl(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 152064,
                                 .hidden_size = 8192,
                                 .intermediate_size = 29568,
                                 .num_hidden_layers = 80,
                                 .num_attention_heads = 64,
                                 .num_key_value_heads = 8,
                                 .max_position_embeddings = 32768,
                                 .rms_norm_eps = 1e-5});
  decoder.qkv_bias = true;
  read_sectioned_rope(decoder);
  if (config.get("use_sliding_window", false)) {
    config.fail("use_sliding_window",
                "is true, but graft runs this family only with full attention. Set it to false.");
  }
  read_layer_types(config, "", std::vector<bool>(decoder.num_layers));
  for (int index = 0; index < decoder.num_layers; ++index) {
    decoder.add_layer({decoder.self_attn(index).rotate().build(), decoder.mlp(index)});
  }
  return std::move(decoder.spec);
}

DecoderSpec make_qwen3_vl(const FamilyParts& parts) {
  DecoderBuilder decoder(parts, {.vocab_size = 151936,
                                 .intermediate_size = 22016,
                                 .num_key_value_heads = 32,
                                 .head_dim = 128,
                                 .max_position_embeddings = 128000});
  return finish_qwen3_vl(decoder, [&](int index) { return decoder.mlp(index); });
}

// transformers normalizes the picks' weights whatever norm_topk_prob says.
DecoderSpec make_qwen3_vl_moe(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 151936,
                                 .hidden_size = 2048,
                                 .intermediate_size = 5632,
                                 .num_hidden_layers = 24,
                                 .num_attention_heads = 16,
                                 .num_key_value_heads = 16,
                                 .max_position_embeddings = 128000});
  const char* count_key = config.has("num_local_experts") ? "num_local_experts" : "num_experts";
  ExpertsConfig experts =
      decoder.experts(read_size(config, count_key, 60, kMaxCount), "num_experts_per_tok", 4,
                      read_size(config, "moe_intermediate_size", 1408, kMaxWidth));
  const auto is_sparse = read_sparse_layers(decoder);
  return finish_qwen3_vl(decoder, [&](int index) {
    if (!is_sparse[index]) return decoder.mlp(index);
    const WeightScope mlp = decoder.layer(index) / "mlp";
    experts.form.order = find_fused_order(mlp / "experts", experts.form);
    return make_mixture(mlp, "gate", experts);
  });
}

}  // namespace graft
