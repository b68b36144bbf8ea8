#include "models/gemma4_layers.h"

#include <cmath>
#include <numbers>
#include <utility>

namespace graft {
namespace {

float root_of(int size) { return std::sqrt(static_cast<float>(size)); }

// The table must have a row for every token that a request may hold.
int read_table_size(const DecoderBuilder& decoder) {
  const char* key = "vocab_size_per_layer_input";
  const int size = read_size(decoder.parts.config, key, 262144, kMaxWidth);
  if (size >= decoder.spec.vocab_size) return size;
  decoder.parts.config.fail(key,
                            "is below vocab_size, so some tokens have no per-layer input. "
                            "Resize that embedding too, and save the model again.");
}

TokenId read_pad_token_id(const DecoderBuilder& decoder) {
  const int id = decoder.parts.config.get("pad_token_id", 0);
  if (id >= 0 && id < decoder.spec.vocab_size) return id;
  decoder.parts.config.fail("pad_token_id", "is not a token of the model. Correct it.");
}

}  // namespace

PerLayerInputs::PerLayerInputs(const DecoderBuilder& decoder, int size)
    : pad_token_id_(read_pad_token_id(decoder)),
      embed_tokens_per_layer_(decoder.parts.scope / "embed_tokens_per_layer",
                              read_table_size(decoder), decoder.num_layers * size),
      per_layer_model_projection_(decoder.parts.scope / "per_layer_model_projection",
                                  decoder.num_layers * size, decoder.spec.hidden_size, false),
      per_layer_projection_norm_(decoder.parts.scope / "per_layer_projection_norm", size,
                                 decoder.spec.norm) {}

Tensor PerLayerInputs::operator()(const Step& step, Tensor embedded) const {
  Backend& backend = *step.rows.backend;
  std::vector<TokenId> tokens = step.tokens;
  for (const int row : step.image_rows) tokens[row] = pad_token_id_;
  const Tensor inputs = embed_tokens_per_layer_(step.rows, tokens);
  backend.scale(inputs, root_of(per_layer_projection_norm_.module().rows));

  const Arena::Scope temporaries(backend.arena());
  const Tensor projected = per_layer_model_projection_(step.rows, embedded);
  backend.scale(projected, 1 / root_of(embedded.cols));
  backend.add_to(inputs, per_layer_projection_norm_(step.rows, projected));
  backend.scale(inputs, 1 / std::numbers::sqrt2_v<float>);
  return inputs;
}

PerLayerGate::PerLayerGate(const DecoderBuilder& decoder, int index, int size)
    : index_(index),
      activation_(decoder.activation),
      per_layer_input_gate_(decoder.layer(index) / "per_layer_input_gate", size,
                            decoder.spec.hidden_size, false),
      per_layer_projection_(decoder.layer(index) / "per_layer_projection", decoder.spec.hidden_size,
                            size, false),
      post_per_layer_input_norm_(decoder.layer(index) / "post_per_layer_input_norm",
                                 decoder.spec.hidden_size, decoder.spec.norm) {}

Tensor PerLayerGate::operator()(const Rows& rows, Tensor hidden, Tensor all_inputs) const {
  const Tensor gate = per_layer_input_gate_(rows, hidden);
  rows.backend->activate(gate, activation_,
                         rows.columns(all_inputs, index_ * gate.cols, gate.cols));
  return post_per_layer_input_norm_(rows, per_layer_projection_(rows, gate));
}

MlpBesideExperts::MlpBesideExperts(const WeightScope& layer, std::unique_ptr<FeedForward> mlp,
                                   const ExpertsConfig& config, const NormConfig& norm)
    : mlp_(std::move(mlp)),
      router_norm_(layer.table->backend(), config.form.hidden_size, norm.eps),
      router_scale_(layer / "router.scale", {config.form.hidden_size}),
      router_(layer / "router.proj", config),
      experts_(layer / "experts", config,
               {.expert_scales =
                    Parameter(layer / "router.per_expert_scale", {config.form.num_experts})}),
      pre_mlp_norm_(layer / "pre_feedforward_layernorm", config.form.hidden_size, norm),
      pre_experts_norm_(layer / "pre_feedforward_layernorm_2", config.form.hidden_size, norm),
      post_mlp_norm_(layer / "post_feedforward_layernorm_1", config.form.hidden_size, norm),
      post_experts_norm_(layer / "post_feedforward_layernorm_2", config.form.hidden_size, norm) {
  layer.table->add_fold({&pre_mlp_norm_.module(), mlp_->readers()});
  layer.table->add_fold({&pre_experts_norm_.module(), experts_.readers()});
}

Tensor MlpBesideExperts::router_logits(const Rows& rows, Tensor hidden) const {
  Backend& backend = *rows.backend;
  const Tensor x = router_norm_(rows, hidden);
  router_scale_.scale(rows, x);
  backend.scale(x, 1 / root_of(x.cols));
  return router_(rows, x);
}

Tensor MlpBesideExperts::operator()(const Rows& rows, Tensor hidden) const {
  const Tensor sum = post_mlp_norm_(rows, (*mlp_)(rows, pre_mlp_norm_(rows, hidden)));
  const Tensor logits = router_logits(rows, hidden);
  const Tensor routed = experts_(rows, pre_experts_norm_(rows, hidden), logits);
  rows.backend->add_to(sum, post_experts_norm_(rows, routed));
  return sum;
}

Gemma4Layer::Gemma4Layer(const DecoderBuilder& decoder, int index, LayerBlocks blocks,
                         int per_layer_size)
    : DecoderLayer(decoder.layer(index), decoder.layer_form, std::move(blocks)),
      layer_scalar_(decoder.layer(index) / "layer_scalar", {1}) {
  if (per_layer_size > 0) per_layer_gate_.emplace(decoder, index, per_layer_size);
}

void Gemma4Layer::finish(const Rows& rows, Tensor hidden, Tensor mixed, Tensor side_inputs) const {
  DecoderLayer::finish(rows, hidden, mixed, side_inputs);
  if (per_layer_gate_) rows.backend->add_to(hidden, (*per_layer_gate_)(rows, hidden, side_inputs));
  layer_scalar_.scale(rows, hidden);
}

}  // namespace graft
