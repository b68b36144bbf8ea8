#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layers/embedding.h"
#include "layers/head.h"
#include "layers/rope.h"
#include "models/decoder_layer.h"
#include "models/model.h"

namespace graft {

// A family's decoder. make_decoder() declares the embedding, the last norm and the head.
struct DecoderSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  int max_positions = 0;  // scaled RoPE may raise it
  const char* embedding_name = "embed_tokens";
  const char* norm_name = "norm";  // of the last norm, which `norm` describes
  NormConfig norm;
  std::vector<RopeConfig> ropes;  // none, one, or one for each kind of layer
  // If set, gives a factor for the query at a position, in the layers that ask for one.
  std::function<float(int position)> query_factor;
  std::vector<std::unique_ptr<DecoderLayer>> layers;

  // Applied to the embeddings of tokens in this order, and not to those of images.
  std::optional<float> embedding_norm_eps;  // of an RMS norm with no weight
  std::optional<float> embedding_scale;
  std::optional<Embedding> learned_positions;  // added; has max_positions rows

  std::optional<bool> is_tied;            // if set, replaces the config's tie_word_embeddings
  WeightUse head_use = WeightUse::kHead;  // with kLayer, no backend rounds the head to int8
  LogitTransform logit_transform;
  // If set, makes from the embeddings what every layer's finish() gets as `side_inputs`.
  std::function<Tensor(const Step& step, Tensor embedded)> side_inputs;
  bool has_bidirectional_images = false;  // as in Model
  bool is_bidirectional = false;          // likewise
  bool has_head = true;
};

// `scope` is the decoder's name prefix in the checkpoint. `vision` may be null.
std::unique_ptr<Model> make_decoder(DecoderSpec spec, const WeightScope& scope, bool is_tied,
                                    std::unique_ptr<Vision> vision);

}  // namespace graft
