#pragma once

#include <array>
#include <initializer_list>
#include <optional>

#include "models/encoders/encoder.h"

namespace graft {

// A family's names for the config's keys.
struct EncoderKeys {
  const char* hidden_size = "hidden_size";
  const char* intermediate_size = "intermediate_size";
  const char* num_layers = "num_hidden_layers";
  const char* num_heads = "num_attention_heads";
  const char* activation = "hidden_act";
  const char* norm_eps = "layer_norm_eps";  // null if the family's is fixed
};

// What transformers assumes for keys that a config omits.
struct EncoderDefaults {
  const char* prefix = "";  // of the encoder's modules, in a checkpoint that has a head
  int vocab_size = 30522;
  int intermediate_size = 3072;
  int num_layers = 12;
  int max_position_embeddings = 512;
  double norm_eps = 1e-12;
  EncoderKeys keys;
};

// The modules of a post-norm layer. BERT's are the defaults.
struct PostNormNames {
  const char* layers = "encoder.layer";
  std::array<const char*, 3> qkv = {"attention.self.query", "attention.self.key",
                                    "attention.self.value"};
  const char* output = "attention.output.dense";
  const char* attention_norm = "attention.output.LayerNorm";
  const char* up = "intermediate.dense";
  const char* down = "output.dense";
  const char* mlp_norm = "output.LayerNorm";
};

// Reads the sizes that every encoder has, and declares the layers that families share. Every
// failure is a CheckpointError.
class EncoderBuilder {
 public:
  EncoderBuilder(const ModelParts& model, const EncoderDefaults& defaults);

  // An encoder as BERT's is, with learned positions and post-norm layers, but with no token types
  // and no heads. `padding_id` is as in EncoderEmbeddings.
  [[nodiscard]] EncoderSpec post_norm_encoder(const PostNormNames& names,
                                              std::optional<TokenId> padding_id = {}) const;
  // An embedding that token ids do not index.
  [[nodiscard]] Embedding table(const char* name, int rows, int cols) const;
  // Ignores these modules, which belong to the heads of other tasks, such as filling masks.
  void skip_heads(std::initializer_list<const char*> names) const;
  // The heads of RoBERTa and MPNet, which never read the model's pooler.
  [[nodiscard]] ClassifierSpecs heads_without_pooler() const;

  const ModelParts& parts;
  WeightScope scope;
  int vocab_size;
  int hidden_size;
  int intermediate_size;
  int num_layers;
  int num_heads;
  int head_dim;
  int max_position_embeddings;
  float norm_eps;
  Activation activation;

 private:
  [[nodiscard]] EncoderBlock post_norm_layer(const WeightScope& layer,
                                             const PostNormNames& names) const;
};

}  // namespace graft
