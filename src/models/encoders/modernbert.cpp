#include <algorithm>
#include <nlohmann/json.hpp>
#include <utility>

#include "layers/activation.h"
#include "layers/mlp.h"
#include "models/decoder_builder.h"
#include "models/encoders/families.h"
#include "models/settings.h"

namespace graft {
namespace {

constexpr EncoderDefaults kModernBertDefaults = {
    .prefix = "model",
    .vocab_size = 50368,
    .intermediate_size = 1152,
    .num_layers = 22,
    .max_position_embeddings = 8192,
    .norm_eps = 1e-5,
    .keys = {.activation = "hidden_activation", .norm_eps = "norm_eps"}};

class ModernBertBuilder : public EncoderBuilder {
 public:
  explicit ModernBertBuilder(const ModelParts& model)
      : EncoderBuilder(model, kModernBertDefaults), config_(model.config) {
    require_sound_heads(config_, {num_heads, num_heads, head_dim}, "num_attention_heads",
                        "hidden_size");
  }

  [[nodiscard]] LayerNorm norm(const WeightScope& at) const {
    return {at, hidden_size, norm_eps, config_.get("norm_bias", false)};
  }

  // rope_scaling applies to both types of layer.
  [[nodiscard]] RopeConfig rope(const char* layer_type, const RopeDefaults& defaults) const {
    Config object = rope_object_for(config_, layer_type);
    if (!config_.is_blank("rope_scaling")) {
      object = object.patched(find_rope_object(config_).json().dump(), "rope_scaling");
    }
    return read_rope_config(config_, object, head_dim, max_position_embeddings, defaults,
                            parts.max_model_len);
  }

  [[nodiscard]] EncoderBlock layer(int index, bool is_sliding) const {
    const WeightScope at = scope / "layers" / index;
    const int size = hidden_size;
    const bool has_bias = config_.get("attention_bias", false);
    const Linear qkv(at / "attn.Wqkv", 3 * size, size, has_bias);
    EncoderBlock block{.attention = {.qkv = {qkv.columns(0, size), qkv.columns(size, size),
                                             qkv.columns(2 * size, size)},
                                     .output = {at / "attn.Wo", size, size, has_bias},
                                     .head_dim = head_dim,
                                     .rope = is_sliding ? 1 : 0},
                       .mlp = std::make_unique<GatedMlp>(at / "mlp", size, intermediate_size,
                                                         config_.get("mlp_bias", false), activation,
                                                         MlpNames{"Wi", "Wi", "Wo"}),
                       .mlp_norm = norm(at / "mlp_norm"),
                       .is_pre_norm = true};
    if (is_sliding) {
      block.attention.reach = read_size(config_, "local_attention", 128, kMaxPositions) / 2;
    }
    // The first layer reads the embeddings' norm.
    if (index > 0) {
      block.attention_norm = norm(at / "attn_norm");
      parts.modules.add_fold({&block.attention_norm->module(), {&qkv.module()}});
    }
    parts.modules.add_fold({&block.mlp_norm.module(), block.mlp->readers()});
    return block;
  }

  // Both classifiers start with the layers that the masked language model's head starts with.
  [[nodiscard]] ClassifierSpecs heads() const {
    const auto pooling = config_.get<std::string>("classifier_pooling", "cls");
    if (pooling != "cls" && pooling != "mean") {
      config_.fail("classifier_pooling", "must be cls or mean. Correct it.");
    }
    const HeadFinish activate =
        activated_by(read_activation(config_, "classifier_activation", "gelu"));
    const HeadFinish finish = [activate, head_norm = norm_of_head()](const Rows& rows, Tensor x) {
      return head_norm(rows, activate(rows, x));
    };
    const HeadSpec head = {{"head.dense", config_.get("classifier_bias", false), finish},
                           {"classifier"}};
    return {pooling == "mean" ? PoolingMode::kMean : PoolingMode::kFirst, head, head};
  }

 private:
  // A bare model has no head, but an adapter may bring one.
  [[nodiscard]] LayerNorm norm_of_head() const {
    ModuleTable& modules = parts.modules;
    if (modules.ledger().has_module("head")) return norm({&modules, "head.norm"});
    return {modules.add_untrained_norm("head.norm", hidden_size, config_.get("norm_bias", false)),
            norm_eps};
  }

  const Config& config_;
};

}  // namespace

EncoderSpec make_modernbert(const ModelParts& parts) {
  const ModernBertBuilder encoder(parts);
  const WeightScope embeddings = encoder.scope / "embeddings";
  EncoderSpec spec{
      .embeddings = {{embeddings / "tok_embeddings", encoder.vocab_size, encoder.hidden_size},
                     encoder.norm(embeddings / "norm")},
      .ropes = {encoder.rope("full_attention", {160000, "global_rope_theta"}),
                encoder.rope("sliding_attention", {10000, "local_rope_theta"})}};
  spec.max_positions = std::max(spec.ropes[0].max_positions, spec.ropes[1].max_positions);
  const int period = read_size(parts.config, "global_attn_every_n_layers", 3, kMaxCount);
  std::vector<bool> slides(encoder.num_layers);
  for (int index = 0; index < encoder.num_layers; ++index) slides[index] = index % period != 0;
  slides = read_layer_types(parts.config, "sliding_attention", std::move(slides));
  for (int index = 0; index < encoder.num_layers; ++index) {
    spec.layers.push_back(encoder.layer(index, slides[index]));
  }
  spec.final_norm = encoder.norm(encoder.scope / "final_norm");
  encoder.skip_heads({"decoder"});
  spec.classifiers = encoder.heads();
  return spec;
}

}  // namespace graft
