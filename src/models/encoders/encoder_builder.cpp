#include "models/encoders/encoder_builder.h"

#include <fmt/format.h>

#include "base/text.h"
#include "layers/activation.h"
#include "layers/mlp.h"
#include "models/settings.h"

namespace graft {
namespace {

// A bare model's checkpoint has no prefix.
WeightScope find_encoder(ModuleTable& modules, const char* prefix) {
  return {&modules, modules.ledger().has_module("embeddings") ? "" : prefix};
}

float read_norm_eps(const Config& config, const EncoderDefaults& defaults) {
  const char* key = defaults.keys.norm_eps;
  return key == nullptr ? static_cast<float>(defaults.norm_eps)
                        : read_positive(config, key, defaults.norm_eps);
}

void refuse_other_variants(const Config& config) {
  for (const char* key : {"is_decoder", "add_cross_attention"}) {
    if (!config.find<bool>(key).value_or(false)) continue;
    config.fail(key, "is true, but graft runs this family only as an encoder. Use another model.",
                Fault::kUnsupported);
  }
  const auto positions = config.find<std::string>("position_embedding_type").value_or("absolute");
  if (positions != "absolute") {
    config.fail("position_embedding_type",
                fmt::format("is '{}', but graft computes only 'absolute' for this family. Use "
                            "another model.",
                            printable(positions)),
                Fault::kUnsupported);
  }
}

}  // namespace

EncoderBuilder::EncoderBuilder(const ModelParts& model, const EncoderDefaults& defaults)
    : parts(model),
      scope(find_encoder(model.modules, defaults.prefix)),
      vocab_size(read_size(model.config, "vocab_size", defaults.vocab_size, kMaxWidth)),
      hidden_size(read_size(model.config, defaults.keys.hidden_size, 768, kMaxWidth)),
      intermediate_size(read_size(model.config, defaults.keys.intermediate_size,
                                  defaults.intermediate_size, kMaxWidth)),
      num_layers(read_size(model.config, defaults.keys.num_layers, defaults.num_layers, kMaxCount)),
      num_heads(read_size(model.config, defaults.keys.num_heads, 12, kMaxCount)),
      head_dim(hidden_size / num_heads),
      max_position_embeddings(read_size(model.config, "max_position_embeddings",
                                        defaults.max_position_embeddings, kMaxWidth)),
      norm_eps(read_norm_eps(model.config, defaults)),
      activation(read_activation(model.config, defaults.keys.activation, "gelu")) {
  if (hidden_size % num_heads != 0) {
    model.config.fail(defaults.keys.num_heads,
                      fmt::format("is {}, which does not divide the hidden size of {}. Correct it.",
                                  num_heads, hidden_size));
  }
  for (const char* buffer : {"embeddings.position_ids", "embeddings.token_type_ids"}) {
    model.modules.skip_tree((scope / buffer).name, "it holds no weights");
  }
  skip_heads({"qa_outputs"});
}

EncoderSpec EncoderBuilder::post_norm_encoder(const PostNormNames& names,
                                              std::optional<TokenId> padding_id) const {
  refuse_other_variants(parts.config);
  const int max_positions = max_position_embeddings - (padding_id ? *padding_id + 1 : 0);
  if (max_positions < parts.max_model_len.value_or(1)) {
    parts.config.fail("max_position_embeddings",
                      fmt::format("leaves room for {} tokens, and learned positions cannot be "
                                  "extended. Lower --max-model-len, or correct the config.",
                                  max_positions));
  }
  EncoderSpec spec{
      .embeddings = {.tokens = {scope / "embeddings.word_embeddings", vocab_size, hidden_size},
                     .norm = {scope / "embeddings.LayerNorm", hidden_size, norm_eps},
                     .positions = table("embeddings.position_embeddings", max_position_embeddings,
                                        hidden_size),
                     .padding_id = padding_id},
      .max_positions = max_positions};
  for (int index = 0; index < num_layers; ++index) {
    spec.layers.push_back(post_norm_layer(scope / names.layers / index, names));
  }
  return spec;
}

EncoderBlock EncoderBuilder::post_norm_layer(const WeightScope& layer,
                                             const PostNormNames& names) const {
  const auto square = [&](const char* name) {
    return Linear(layer / name, hidden_size, hidden_size, true);
  };
  const auto [q, k, v] = names.qkv;
  const EncoderAttention attention{
      .qkv = {square(q).columns(), square(k).columns(), square(v).columns()},
      .output = square(names.output),
      .head_dim = head_dim};
  const Linear up(layer / names.up, intermediate_size, hidden_size, true);
  const Linear down(layer / names.down, hidden_size, intermediate_size, true);
  return {.attention = attention,
          .attention_norm = LayerNorm(layer / names.attention_norm, hidden_size, norm_eps),
          .mlp = std::make_unique<UngatedMlp>(up, activation, down),
          .mlp_norm = {layer / names.mlp_norm, hidden_size, norm_eps}};
}

Embedding EncoderBuilder::table(const char* name, int rows, int cols) const {
  return Embedding(parts.modules.add_position_embedding((scope / name).name, rows, cols));
}

void EncoderBuilder::skip_heads(std::initializer_list<const char*> names) const {
  for (const char* name : names) {
    parts.modules.skip_tree(name, "graft serves an encoder only to embed and to classify");
  }
}

ClassifierSpecs EncoderBuilder::heads_without_pooler() const {
  parts.modules.skip_tree((scope / "pooler").name, "no embedding or classifier reads the pooler");
  return {.of_sequence = {{"classifier.dense", true, activated_by(Activation::kTanh)},
                          {"classifier.out_proj"}},
          .of_tokens = {{"classifier"}}};
}

}  // namespace graft
