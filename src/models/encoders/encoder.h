#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "layers/embedding.h"
#include "layers/rope_config.h"
#include "models/encoders/encoder_block.h"
#include "models/model.h"

namespace graft {

// The norm of the sum of a token's, its position's and its type's embeddings.
struct EncoderEmbeddings {
  Embedding tokens;
  LayerNorm norm;
  std::optional<Embedding> positions;
  std::optional<Embedding> token_types;
  // If set, positions count from this id plus 1 and pass over the tokens that have it, whose own
  // position is the id.
  std::optional<TokenId> padding_id;
};

// A learned addend to attention scores, which depends on how far the key is from the query.
struct RelativeBias {
  Embedding table;               // [buckets, heads]
  std::vector<TokenId> buckets;  // for each distance from -n to n
};

// All that tells one family of text encoders from another.
struct EncoderSpec {
  EncoderEmbeddings embeddings;
  int max_positions = 0;
  std::vector<EncoderBlock> layers;
  std::optional<LayerNorm> final_norm;
  std::vector<RopeConfig> ropes;
  std::optional<RelativeBias> relative_bias;
  ClassifierSpecs classifiers;
};

// `modules` is the table to which the spec's layers were declared.
std::unique_ptr<Model> make_encoder(EncoderSpec spec, ModuleTable& modules);

}  // namespace graft
