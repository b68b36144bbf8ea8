// EAGLE-3: one Llama layer that reads the target's states at three depths, and a head over the
// commonest tokens. SafeAILab's checkpoints have a flat config and call the layer "midlayer". Those
// of the speculators library nest the layer's config and call it "layers.0".

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>

#include "models/decoder_builder.h"
#include "models/drafts/draft_network.h"

namespace graft {
namespace {

// SpecForge and Model Optimizer put some settings under "eagle_config".
Config holder_of(const Config& config, const char* key) {
  const std::optional<Config> nested = config.child("eagle_config");
  return nested && nested->has(key) ? *nested : config;
}

bool is_switched_on(const Config& config, const char* key) {
  return holder_of(config, key).find<bool>(key).value_or(false);
}

std::vector<int> read_tap_depths(const Config& config, const Config& target) {
  const char* key = "eagle_aux_hidden_state_layer_ids";
  const int num_layers =
      read_size(target, first_key_of(target, {"num_hidden_layers", "n_layer"}), {}, kMaxCount);
  const Config holder = holder_of(config, key);
  std::vector<int> depths = holder.is_blank(key) ? std::vector{2, num_layers / 2, num_layers - 3}
                                                 : holder.require<std::vector<int>>(key);
  // The references collect the states as the layers run, whatever the order of the list.
  std::ranges::sort(depths);
  if (depths.front() < 0 || depths.back() > num_layers) {
    holder.fail(key, fmt::format("asks for layers {} to {}, but the model has {}. Use a head that "
                                 "was trained for this model.",
                                 depths.front(), depths.back(), num_layers));
  }
  return depths;
}

// "d2t" holds each logit's distance to its token. "t2d" says the same the other way round.
std::vector<TokenId> read_token_of_logit(Ledger& ledger, int num_logits, int vocab_size) {
  ledger.skip("t2d", "d2t implies it");
  if (num_logits == vocab_size) {
    ledger.skip("d2t", "the head has a logit for every token");
    return {};
  }
  const StoredTensor& d2t = ledger.take("d2t");
  d2t.require_shape({num_logits});
  std::vector<TokenId> tokens;
  for (const float distance : d2t.to_floats()) {
    const double token = static_cast<double>(tokens.size()) + distance;
    if (token < 0 || token >= vocab_size) {
      d2t.fail(
          fmt::format("names token {}, but the model has {}. Use a head that was trained for "
                      "this model.",
                      token, vocab_size));
    }
    tokens.push_back(static_cast<TokenId>(token));
  }
  return tokens;
}

// Its projections read the embedding and the state side by side.
std::unique_ptr<SelfAttention> make_wide_attention(DecoderBuilder& decoder,
                                                   const WeightScope& scope) {
  const Config& config = decoder.parts.config;
  decoder.read_attention_bias();
  AttentionBuilder attention = decoder.self_attn(0);
  attention.scope = scope;
  attention.config.attention_window =
      read_windows(config, read_window_size(config, "sliding_window"), {false}).front();
  attention.o_proj.emplace(scope / "o_proj", attention.hidden_size,
                           attention.config.heads.query_size(), attention.o_bias);
  attention.hidden_size *= 2;
  if (scope.table->ledger().has_module((scope / "q_norm").name)) {
    attention.normalize_heads(decoder.spec.norm);
  }
  return attention.rotate().build();
}

class Eagle3Head final : public DraftNetwork {
 public:
  Eagle3Head(const Config& config, DecoderBuilder& decoder, const WeightScope& layer,
             const DraftTarget& target)
      : normalizes_residual_(is_switched_on(config, "norm_before_residual")),
        normalizes_state_(is_switched_on(config, "norm_output")),
        embed_tokens_(declare_embedding(decoder, target)),
        input_layernorm_(declare_norm(decoder, layer / "input_layernorm")),
        hidden_norm_(declare_norm(decoder, layer / "hidden_norm")),
        rope_(decoder.spec.ropes.front(), layer.table->backend()),
        self_attn_(make_wide_attention(decoder, layer / "self_attn")),
        post_attention_layernorm_(declare_norm(decoder, layer / "post_attention_layernorm")),
        mlp_(decoder.mlp(layer / "mlp", decoder.intermediate_size,
                         decoder.parts.config.get("mlp_bias", false))),
        norm_(declare_norm(decoder, decoder.parts.scope / "norm")),
        lm_head_(declare_lm_head(config, decoder, target)) {
    shape_ = {.num_embeddings = embed_tokens_.module().rows,
              .tap_depths = read_tap_depths(config, decoder_config_of(target.config)),
              .token_of_logit = read_token_of_logit(layer.table->ledger(), lm_head_.module().rows,
                                                    decoder.spec.vocab_size)};
    const WeightScope& scope = decoder.parts.scope;
    const auto num_taps = static_cast<int>(shape_.tap_depths.size());
    const int tap_width = target.embedding.cols;
    if (is_switched_on(config, "norm_before_fc")) {
      input_norm_.emplace(scope / "input_norm", num_taps * tap_width, decoder.spec.norm);
    }
    for (int tap = 0; is_switched_on(config, "fc_norm") && tap < num_taps; ++tap) {
      fc_norms_.emplace_back(scope / "fc_norm" / tap, tap_width, decoder.spec.norm);
    }
    fc_.emplace(scope / "fc", decoder.spec.hidden_size, num_taps * tap_width, false);
  }

  [[nodiscard]] Tensor fuse(const Rows& rows, std::span<const Tensor> taps) const override {
    Tensor joined = join_columns(rows, taps);
    if (input_norm_) joined = (*input_norm_)(rows, joined);
    const int width = taps.front().cols;
    for (int tap = 0; tap < std::ssize(fc_norms_); ++tap) {
      const Tensor part = fc_norms_[tap](rows, rows.columns(joined, tap * width, width));
      rows.backend->place_columns(part, tap * width, joined);
    }
    return (*fc_)(rows, joined);
  }

  [[nodiscard]] Tensor forward(const Step& step, Tensor state) const override {
    const std::array inputs = {input_layernorm_(step.rows, embed_tokens_(step.rows, step.tokens)),
                               hidden_norm_(step.rows, state)};
    const Tensor mixed = self_attn_->mix_output_rows(step, join_columns(step.rows, inputs),
                                                     std::array{rope_.angles(step)});
    const Tensor hidden = step.keep_output_rows(normalizes_residual_ ? inputs[1] : state);
    if (hidden.rows == 0) return hidden;
    const Rows& rows = step.output_rows;
    rows.backend->add_to(hidden, self_attn_->project(rows, mixed));
    rows.backend->add_to(hidden, (*mlp_)(rows, post_attention_layernorm_(rows, hidden)));
    return normalizes_state_ ? norm_(rows, hidden) : hidden;
  }

  [[nodiscard]] Tensor logits(const Rows& rows, Tensor state) const override {
    return lm_head_(rows, normalizes_state_ ? state : norm_(rows, state));
  }

 private:
  static RmsNorm declare_norm(const DecoderBuilder& decoder, const WeightScope& scope) {
    return {scope, decoder.spec.hidden_size, decoder.spec.norm};
  }

  // A checkpoint may leave out its embedding and its head, which are then the target's.
  static const Module& borrow(const DecoderBuilder& decoder, const Module& module) {
    if (module.cols == decoder.spec.hidden_size) return module;
    decoder.parts.config.fail(
        "hidden_size", fmt::format("is {}, but the model's is {}. Use a head that was trained for "
                                   "this model.",
                                   decoder.spec.hidden_size, module.cols));
  }

  static const Module& declare_embedding(const DecoderBuilder& decoder, const DraftTarget& target) {
    ModuleTable& table = *decoder.parts.scope.table;
    if (!table.ledger().has_module("embed_tokens")) return borrow(decoder, target.embedding);
    return table.add_embedding("embed_tokens", decoder.spec.vocab_size, decoder.spec.hidden_size);
  }

  static const Module& declare_lm_head(const Config& config, const DecoderBuilder& decoder,
                                       const DraftTarget& target) {
    ModuleTable& table = *decoder.parts.scope.table;
    if (!table.ledger().has_module("lm_head")) return borrow(decoder, target.head());
    const int num_logits =
        read_size(config, "draft_vocab_size", decoder.spec.vocab_size, kMaxWidth);
    return table.add_linear("lm_head", num_logits, decoder.spec.hidden_size, false);
  }

  bool normalizes_residual_;
  bool normalizes_state_;
  std::optional<RmsNorm> input_norm_;
  std::vector<RmsNorm> fc_norms_;  // none, or one for each tap
  std::optional<Linear> fc_;       // always set
  Embedding embed_tokens_;
  RmsNorm input_layernorm_, hidden_norm_;
  Rope rope_;
  std::unique_ptr<SelfAttention> self_attn_;
  RmsNorm post_attention_layernorm_;
  std::unique_ptr<FeedForward> mlp_;
  RmsNorm norm_;
  Linear lm_head_;
};

}  // namespace

bool is_eagle3(const Config& config) {
  const auto type = config.find<std::string>("speculators_model_type");
  return type ? *type == "eagle3" : config.has("draft_vocab_size");
}

std::unique_ptr<DraftNetwork> make_eagle3_head(const ModelParts& parts, const DraftTarget& target) {
  const Config& config = parts.config;
  require_value(config, "speculators_model_type", "eagle3");
  const WeightScope scope{&parts.modules, ""};
  DecoderBuilder decoder({config.child("transformer_layer_config").value_or(config), scope,
                          &parts.cache_plan, parts.max_model_len},
                         {.vocab_size = target.embedding.rows,
                          .intermediate_size = 11008,
                          .num_hidden_layers = 1,
                          .max_position_embeddings = 2048});
  if (decoder.num_layers != 1) {
    decoder.parts.config.fail(
        "num_hidden_layers",
        fmt::format("is {}, but graft runs EAGLE-3 heads of one layer. Use such a head.",
                    decoder.num_layers),
        Fault::kUnsupported);
  }
  decoder.read_rope();
  for (const char* tree : {"verifier_norm", "verifier_lm_head"}) {
    parts.modules.skip_tree(tree, "only training reads it");
  }
  return std::make_unique<Eagle3Head>(config, decoder, scope.first_of({"midlayer", "layers.0"}),
                                      target);
}

}  // namespace graft
