#pragma once

#include <memory>
#include <optional>

#include "layers/blocks.h"
#include "layers/norms.h"

namespace graft {

// The names of the norms before and after a block. Null leaves one out.
struct BranchNorms {
  const char* input = nullptr;
  const char* output = nullptr;
};

// What a family puts around the blocks of its layers.
struct LayerForm {
  int hidden_size = 0;
  NormConfig norm;
  BranchNorms mixer = {"input_layernorm"};
  BranchNorms mlp = {"post_attention_layernorm"};
  std::optional<float> output_norm_eps;  // if it is not norm.eps
  float residual_scale = 1.0F;

  // Normalizes each block's output as well as its input, under Gemma's names.
  void use_sandwich_norms() {
    mixer = {"input_layernorm", "post_attention_layernorm"};
    mlp = {"pre_feedforward_layernorm", "post_feedforward_layernorm"};
  }
};

// Either may be null.
struct LayerBlocks {
  std::unique_ptr<TokenMixer> mixer;
  std::unique_ptr<FeedForward> mlp;
};

// hidden += residual_scale * output_norm(block(input_norm(hidden))), less the block itself.
class Branch {
 public:
  Branch(const WeightScope& scope, const LayerForm& form, const BranchNorms& names,
         const Block& block);

  [[nodiscard]] Tensor input(const Rows& rows, Tensor hidden) const {
    return input_norm_ ? (*input_norm_)(rows, hidden) : hidden;
  }
  // May overwrite `output`.
  void add(const Rows& rows, Tensor hidden, Tensor output) const;

 private:
  std::optional<Norm> input_norm_, output_norm_;
  float scale_;
};

// A residual branch through a token mixer, and then one through an MLP.
class DecoderLayer {
 public:
  DecoderLayer(const WeightScope& scope, const LayerForm& form, LayerBlocks blocks);
  DecoderLayer(const DecoderLayer&) = delete;
  DecoderLayer& operator=(const DecoderLayer&) = delete;
  virtual ~DecoderLayer() = default;

  [[nodiscard]] bool writes_cache() const { return blocks_.mixer && blocks_.mixer->writes_cache(); }

  // These run the input norm and the token mixer, and return what finish() takes as `mixed`.
  [[nodiscard]] Tensor mix(const Step& step, Tensor hidden, std::span<const Tensor> angles) const;
  [[nodiscard]] Tensor mix_output_rows(const Step& step, Tensor hidden,
                                       std::span<const Tensor> angles) const;

  // Runs the output projection and the MLP, which treat each row alone. Updates `hidden` in place.
  virtual void finish(const Rows& rows, Tensor hidden, Tensor mixed, Tensor side_inputs) const;

 private:
  LayerBlocks blocks_;
  std::optional<Branch> mixer_branch_, mlp_branch_;  // set for each block that there is
};

}  // namespace graft
