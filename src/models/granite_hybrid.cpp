#include <fmt/format.h>

#include "models/families.h"
#include "models/granite.h"
#include "models/mamba_settings.h"

namespace graft {
namespace {

Mamba2Config read_granite_mamba(const DecoderBuilder& decoder) {
  const Config& config = decoder.parts.config;
  const int width = read_size(config, "mamba_expand", 2, 64) * decoder.spec.hidden_size;
  const int heads = read_size(config, "mamba_n_heads", 128, kMaxScanSize);
  if (width % heads != 0 || width / heads > kMaxScanSize) {
    config.fail("mamba_n_heads", fmt::format("is {}, but must cut mamba_expand * hidden_size = {} "
                                             "into equal heads of at most {}. Correct it.",
                                             heads, width, kMaxScanSize));
  }
  Mamba2Config mamba{
      .hidden_size = decoder.spec.hidden_size,
      .shape = {heads, width / heads, read_scan_groups(config, "mamba_n_groups", 1, heads),
                read_size(config, "mamba_d_state", 256, kMaxScanSize)},
      .conv = {read_size(config, "mamba_d_conv", 4, kMaxConvWidth),
               config.get("mamba_conv_bias", true), decoder.activation},
      .has_bias = config.get("mamba_proj_bias", false),
      .eps = decoder.spec.norm.eps};
  read_step_limits(config, "time_step_limit", mamba);
  return mamba;
}

}  // namespace

DecoderSpec make_granite_hybrid(const FamilyParts& parts) {
  const Config& config = parts.config;
  DecoderBuilder decoder(parts, kGraniteDefaults);
  set_up_granite(decoder);
  decoder.mlp_names = {"input_linear", "input_linear", "output_linear"};
  const bool has_rope = config.find<std::string>("position_embedding_type") == "rope";
  if (has_rope) decoder.read_rope();
  const bool has_experts = read_count(config, "num_local_experts", 8) > 0;
  const int shared_width = read_size(config, "shared_intermediate_size", 1024, kMaxWidth);
  const auto is_mamba =
      read_layer_types(config, "linear_attention", std::vector(decoder.num_layers, true));
  for (int index = 0; index < decoder.num_layers; ++index) {
    LayerBlocks blocks;
    if (is_mamba[index]) {
      blocks.mixer = std::make_unique<Mamba2>(decoder.layer(index) / "mamba",
                                              read_granite_mamba(decoder), *parts.cache_plan);
    } else {
      AttentionBuilder attention = decoder.self_attn(index);
      blocks.mixer = (has_rope ? attention.rotate() : attention).build();
    }
    blocks.mlp = decoder.mlp(decoder.layer(index) / "shared_mlp", shared_width);
    if (has_experts) blocks.mlp = make_granite_mixture(decoder, index, std::move(blocks.mlp));
    decoder.add_layer(std::move(blocks));
  }
  return std::move(decoder.spec);
}

}  // namespace graft
