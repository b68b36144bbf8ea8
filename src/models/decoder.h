#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "layers/blocks.h"
#include "layers/norms.h"
#include "layers/rope.h"
#include "models/model.h"

namespace graft {

// x += mixer(norm(x)), then x += mlp(norm(x)). A family with another order overrides finish().
class DecoderLayer {
 public:
  // `mlp_norm` is the name of the norm before the MLP.
  DecoderLayer(const WeightScope& scope, int hidden_size, const NormConfig& norm,
               std::unique_ptr<TokenMixer> mixer, std::unique_ptr<FeedForward> mlp,
               const char* mlp_norm = "post_attention_layernorm");
  DecoderLayer(const DecoderLayer&) = delete;
  DecoderLayer& operator=(const DecoderLayer&) = delete;
  virtual ~DecoderLayer() = default;

  [[nodiscard]] bool writes_cache() const { return mixer_->writes_cache(); }

  // Runs the input norm and the token mixer. Returns what finish() takes as `mixed`.
  [[nodiscard]] Tensor mix(const Step& step, Tensor hidden, std::span<const Tensor> angles) const {
    return mixer_->mix(step, input_layernorm_(step.rows, hidden), angles);
  }
  [[nodiscard]] Tensor mix_output_rows(const Step& step, Tensor hidden,
                                       std::span<const Tensor> angles) const {
    return mixer_->mix_output_rows(step, input_layernorm_(step.rows, hidden), angles);
  }

  // Runs the output projection and the MLP, which treat each row alone. Updates `hidden` in place.
  virtual void finish(const Rows& rows, Tensor hidden, Tensor mixed, Tensor side_inputs) const;

 protected:
  [[nodiscard]] Tensor project(const Rows& rows, Tensor mixed) const {
    return mixer_->project(rows, mixed);
  }
  [[nodiscard]] Tensor feed_forward(const Rows& rows, Tensor hidden) const {
    return (*mlp_)(rows, mlp_norm_(rows, hidden));
  }

 private:
  RmsNorm input_layernorm_;
  std::unique_ptr<TokenMixer> mixer_;
  RmsNorm mlp_norm_;
  std::unique_ptr<FeedForward> mlp_;
};

// A family's decoder, apart from its embedding, last norm and head, which all families name alike.
struct DecoderSpec {
  int vocab_size = 0;
  int hidden_size = 0;
  NormConfig norm;
  std::vector<RopeConfig> ropes;
  // If set, gives a factor for the query at a position, in the layers that ask for one.
  std::function<float(int position)> query_factor;
  std::vector<std::unique_ptr<DecoderLayer>> layers;

  std::optional<float> embedding_scale;  // of tokens, and not of images
  std::optional<float> logit_cap;        // logits become cap * tanh(logit / cap)
  // If set, makes from the embeddings what every layer's finish() gets as `side_inputs`.
  std::function<Tensor(const Step& step, Tensor embedded)> side_inputs;
  bool has_bidirectional_images = false;  // as in Model
};

// `scope` is the decoder's name prefix in the checkpoint. `vision` may be null.
std::unique_ptr<Model> make_decoder(DecoderSpec spec, const WeightScope& scope, bool is_tied,
                                    std::unique_ptr<Vision> vision);

}  // namespace graft
