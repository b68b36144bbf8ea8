#pragma once

#include <memory>
#include <utility>

#include "models/decoder_builder.h"

// What Gemma 3 and 4 share.

namespace graft {

inline constexpr DecoderDefaults kGemmaDefaults = {.vocab_size = 262208,
                                                   .hidden_size = 2304,
                                                   .intermediate_size = 9216,
                                                   .num_hidden_layers = 26,
                                                   .num_attention_heads = 8,
                                                   .num_key_value_heads = 4,
                                                   .head_dim = 256,
                                                   .max_position_embeddings = 131072,
                                                   .norms_add_one = true,
                                                   .activation_key = "hidden_activation",
                                                   .activation = "gelu_pytorch_tanh"};

// Reads the settings that both have.
void set_up_gemma(DecoderBuilder& decoder);

// The object of `rope_parameters` for one layer type, or `fallback`, which is JSON text.
Config rope_object_for(const Config& config, const char* layer_type, const char* fallback);

// A decoder layer that normalizes the outputs of attention and the MLP as well as their inputs.
class GemmaLayer : public DecoderLayer {
 public:
  GemmaLayer(const DecoderBuilder& decoder, int index, std::unique_ptr<TokenMixer> mixer,
             std::unique_ptr<FeedForward> mlp);

  void finish(const Rows& rows, Tensor hidden, Tensor mixed, Tensor side_inputs) const override;

 private:
  // Maps the MLP's output to the input of post_feedforward_layernorm.
  [[nodiscard]] virtual Tensor join_mlp(const Rows& /*rows*/, Tensor /*hidden*/, Tensor mlp) const {
    return mlp;
  }

  RmsNorm post_attention_layernorm_;
  RmsNorm post_feedforward_layernorm_;
};

}  // namespace graft
