#include "models/encoders/families.h"

namespace graft {

EncoderSpec make_distilbert(const ModelParts& parts) {
  const EncoderBuilder encoder(
      parts, {.prefix = "distilbert",
              .num_layers = 6,
              .keys = {"dim", "hidden_dim", "n_layers", "n_heads", "activation", nullptr}});
  EncoderSpec spec =
      encoder.post_norm_encoder({.layers = "transformer.layer",
                                 .qkv = {"attention.q_lin", "attention.k_lin", "attention.v_lin"},
                                 .output = "attention.out_lin",
                                 .attention_norm = "sa_layer_norm",
                                 .up = "ffn.lin1",
                                 .down = "ffn.lin2",
                                 .mlp_norm = "output_layer_norm"});
  encoder.skip_heads({"vocab_transform", "vocab_layer_norm", "vocab_projector"});
  spec.classifiers = {
      .of_sequence = {{"pre_classifier", true, activated_by(Activation::kRelu)}, {"classifier"}},
      .of_tokens = {{"classifier"}}};
  return spec;
}

}  // namespace graft
