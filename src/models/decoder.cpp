#include "models/decoder.h"

#include "layers/embedding.h"
#include "layers/gated_mlp.h"
#include "layers/head.h"
#include "layers/rms_norm.h"

namespace graft {
namespace {

class DecoderLayer {
 public:
  DecoderLayer(const DecoderConfig& config, const WeightScope& weights, int index, CachePlan& plan)
      : head_dim_(config.heads.head_dim),
        input_layernorm_(weights / "input_layernorm", config.hidden_size, config.rms_norm_eps),
        attention_(weights / "self_attn", config.heads, config.windows[index], plan),
        q_proj_(weights / "self_attn.q_proj", config.heads.query_size(), config.hidden_size,
                config.qkv_bias),
        k_proj_(weights / "self_attn.k_proj", config.heads.kv_size(), config.hidden_size,
                config.qkv_bias),
        v_proj_(weights / "self_attn.v_proj", config.heads.kv_size(), config.hidden_size,
                config.qkv_bias),
        o_proj_(weights / "self_attn.o_proj", config.hidden_size, config.heads.query_size(),
                config.o_bias),
        post_attention_layernorm_(weights / "post_attention_layernorm", config.hidden_size,
                                  config.rms_norm_eps),
        mlp_(weights / "mlp", config.hidden_size, config.intermediate_size, config.mlp_bias) {
    if (config.qk_norm) {
      q_norm_.emplace(weights / "self_attn.q_norm", head_dim_, config.rms_norm_eps);
      k_norm_.emplace(weights / "self_attn.k_norm", head_dim_, config.rms_norm_eps);
    }
    weights.table->ledger().skip((weights / "self_attn.rotary_emb.inv_freq").name,
                                 "RoPE's frequencies are computed from the config");
    weights.table->add_fold(
        {&input_layernorm_.module(), {&q_proj_.module(), &k_proj_.module(), &v_proj_.module()}});
    weights.table->add_fold({&v_proj_.module(), {&o_proj_.module()}, head_dim_});
    mlp_.declare_folds(*weights.table, post_attention_layernorm_.module());
  }

  // The part that mixes tokens. Returns what o_proj takes.
  [[nodiscard]] Tensor attend(const Step& step, Tensor hidden, Tensor angles) const {
    const Rows& rows = step.rows;
    auto [q, k, v] =
        apply_together(rows, input_layernorm_(rows, hidden), q_proj_, k_proj_, v_proj_);
    if (q_norm_) q = (*q_norm_)(rows, q);
    if (k_norm_) k = (*k_norm_)(rows, k);
    rows.backend->rotate(q, {head_dim_}, angles);
    rows.backend->rotate(k, {head_dim_}, angles);
    return attention_(step, q, k, v);
  }

  // The rest, which treats each row alone. Updates `hidden` in place.
  void finish(const Rows& rows, Tensor hidden, Tensor attended) const {
    rows.backend->add_to(hidden, o_proj_(rows, attended));
    rows.backend->add_to(hidden, mlp_(rows, post_attention_layernorm_(rows, hidden)));
  }

 private:
  int head_dim_;
  RmsNorm input_layernorm_;
  PagedAttention attention_;
  Linear q_proj_, k_proj_, v_proj_, o_proj_;
  std::optional<RmsNorm> q_norm_, k_norm_;
  RmsNorm post_attention_layernorm_;
  GatedMlp mlp_;
};

class Decoder final : public Model {
 public:
  Decoder(const DecoderConfig& config, const WeightScope& weights, CachePlan& plan)
      : max_positions_(config.rope.max_positions),
        rope_(config.rope, weights.table->backend()),
        embed_tokens_(weights / "embed_tokens", config.vocab_size, config.hidden_size),
        norm_(weights / "norm", config.hidden_size, config.rms_norm_eps),
        lm_head_(weights.table->add_head("lm_head", embed_tokens_.module(),
                                         config.tie_word_embeddings)) {
    for (int index = 0; index < config.num_layers; ++index) {
      layers_.emplace_back(config, weights / "layers" / index, index, plan);
    }
  }

  [[nodiscard]] int vocab_size() const override { return embed_tokens_.module().rows; }
  [[nodiscard]] int max_positions() const override { return max_positions_; }

  [[nodiscard]] Tensor forward(const Step& step) const override {
    const Tensor hidden = embed_tokens_(step);
    const Tensor angles = rope_.angles(step);
    for (const DecoderLayer& layer : std::span(layers_).first(layers_.size() - 1)) {
      const Arena::Scope temporaries(step.rows.backend->arena());
      layer.finish(step.rows, hidden, layer.attend(step, hidden, angles));
    }
    // Once the last layer has cached a row's key and value, only a wanted row matters.
    const Tensor attended = layers_.back().attend(step, hidden, angles);
    const Tensor wanted = step.keep_wanted(hidden);
    layers_.back().finish(step.wanted, wanted, step.keep_wanted(attended));
    return norm_(step.wanted, wanted);
  }

  [[nodiscard]] Tensor logits(const Rows& rows, Tensor hidden) const override {
    return lm_head_(rows, hidden);
  }

 private:
  int max_positions_;
  Rope rope_;
  Embedding embed_tokens_;
  std::vector<DecoderLayer> layers_;
  RmsNorm norm_;
  Head lm_head_;
};

}  // namespace

std::unique_ptr<Model> make_decoder(const DecoderConfig& config, const ModelParts& parts) {
  // A model saved without its head, as AutoModel does, has no "model." in its names.
  const bool is_bare = !parts.modules.ledger().with_prefix("embed_tokens.").empty();
  return std::make_unique<Decoder>(config, WeightScope{&parts.modules, is_bare ? "" : "model"},
                                   parts.cache_plan);
}

}  // namespace graft
