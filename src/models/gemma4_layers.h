#pragma once

#include <optional>

#include "layers/embedding.h"
#include "layers/parameter.h"
#include "models/gemma.h"

// The parts that only Gemma 4 has.

namespace graft {

// Per-layer embeddings: computes [tokens, num_layers * size], one short vector for each layer.
class PerLayerInputs {
 public:
  PerLayerInputs(const DecoderBuilder& decoder, int size);

  Tensor operator()(const Step& step, Tensor embedded) const;

 private:
  TokenId pad_token_id_;
  Embedding embed_tokens_per_layer_;
  Linear per_layer_model_projection_;
  RmsNorm per_layer_projection_norm_;
};

// Mixes one layer's slice of PerLayerInputs into the hidden state.
class PerLayerGate {
 public:
  PerLayerGate(const DecoderBuilder& decoder, int index, int size);

  Tensor operator()(const Rows& rows, Tensor hidden, Tensor all_inputs) const;

 private:
  int index_;
  Activation activation_;
  Linear per_layer_input_gate_;
  Linear per_layer_projection_;
  RmsNorm post_per_layer_input_norm_;
};

// A dense MLP and experts side by side. It takes the hidden state as it is, since each side and the
// router normalize it in their own way.
class MlpBesideExperts final : public FeedForward {
 public:
  MlpBesideExperts(const WeightScope& layer, std::unique_ptr<FeedForward> mlp,
                   const ExpertsConfig& config, const NormConfig& norm);

  [[nodiscard]] std::vector<const Module*> readers() const override { return {}; }

  Tensor operator()(const Rows& rows, Tensor hidden) const override;

 private:
  [[nodiscard]] Tensor router_logits(const Rows& rows, Tensor hidden) const;

  std::unique_ptr<FeedForward> mlp_;
  PlainRmsNorm router_norm_;
  Parameter router_scale_;
  Router router_;
  Experts experts_;
  RmsNorm pre_mlp_norm_, pre_experts_norm_, post_mlp_norm_, post_experts_norm_;
};

class Gemma4Layer final : public DecoderLayer {
 public:
  // `per_layer_size` is 0 if the model has no such inputs.
  Gemma4Layer(const DecoderBuilder& decoder, int index, LayerBlocks blocks, int per_layer_size);

  void finish(const Rows& rows, Tensor hidden, Tensor mixed, Tensor side_inputs) const override;

 private:
  std::optional<PerLayerGate> per_layer_gate_;
  Parameter layer_scalar_;
};

}  // namespace graft
