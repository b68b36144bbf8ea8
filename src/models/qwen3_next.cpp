#include "models/families.h"
#include "models/mixtures.h"
#include "models/qwen3_5.h"

namespace graft {
namespace {

// Each projection has all the outputs of one key head and of its value heads, then the next's.
DeltaColumns declare_interleaved_inputs(const WeightScope& scope, const DeltaNetConfig& config) {
  const DeltaShape& shape = config.shape;
  const int gates = shape.num_value_heads / shape.num_key_heads;
  const int keys = shape.key_dim;
  const int values = gates * shape.value_dim;
  const int period = 2 * keys + 2 * values;
  const WeightScope whole = scope / "in_proj_qkvz";
  DeltaColumns inputs;
  if (scope.table->ledger().has_module((whole / 0).name)) {
    // GGUF stores q, k and v apart from z, in plain order. See Arrangement::rows_in_whole.
    inputs.qkv = {Linear(whole / 0, shape.qkv_size(), config.hidden_size, false).columns()};
    inputs.z = Linear(whole / 1, shape.value_size(), config.hidden_size, false).columns();
  } else {
    const Linear qkvz(whole, shape.num_key_heads * period, config.hidden_size, false);
    inputs.qkv = {qkvz.columns(0, keys, period), qkvz.columns(keys, keys, period),
                  qkvz.columns(2 * keys, values, period)};
    inputs.z = qkvz.columns(2 * keys + values, values, period);
  }
  const Linear ba(scope / "in_proj_ba", 2 * shape.num_value_heads, config.hidden_size, false);
  inputs.b = ba.columns(0, gates, 2 * gates);
  inputs.a = ba.columns(gates, gates, 2 * gates);
  return inputs;
}

}  // namespace

DecoderSpec make_qwen3_next(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, {.vocab_size = 151936,
                                 .hidden_size = 2048,
                                 .intermediate_size = 5632,
                                 .num_hidden_layers = 48,
                                 .num_attention_heads = 16,
                                 .num_key_value_heads = 2,
                                 .head_dim = 256,
                                 .max_position_embeddings = 32768,
                                 .norm_kind = NormKind::kRmsPlusOne});
  decoder.read_rope({.share = 0.25});
  const int num_experts = read_count(config, "num_experts", 512);
  const auto is_sparse = read_sparse_layers(decoder);
  add_delta_net_layers(decoder, declare_interleaved_inputs, [&](int index) {
    if (num_experts == 0 || !is_sparse[index]) return decoder.mlp(index);
    ExpertsConfig experts =
        decoder.experts(num_experts, "num_experts_per_tok", 10,
                        read_size(config, "moe_intermediate_size", 512, kMaxWidth));
    if (!config.get("norm_topk_prob", true)) experts.router.score = RouterScore::kSoftmax;
    return make_qwen_mixture(decoder, decoder.layer(index) / "mlp", experts,
                             read_size(config, "shared_expert_intermediate_size", 512, kMaxWidth));
  });
  return std::move(decoder.spec);
}

}  // namespace graft
