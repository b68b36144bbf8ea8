// BERT, and RoBERTa, which XLM-RoBERTa and CamemBERT repeat.

#include "models/encoders/families.h"
#include "models/settings.h"

namespace graft {
namespace {

EncoderSpec with_token_types(const EncoderBuilder& encoder, std::optional<TokenId> padding_id) {
  EncoderSpec spec = encoder.post_norm_encoder({}, padding_id);
  const int num_types = read_size(encoder.parts.config, "type_vocab_size", 2, kMaxCount);
  spec.embeddings.token_types =
      encoder.table("embeddings.token_type_embeddings", num_types, encoder.hidden_size);
  return spec;
}

}  // namespace

EncoderSpec make_bert(const ModelParts& parts) {
  const EncoderBuilder encoder(parts, {.prefix = "bert"});
  EncoderSpec spec = with_token_types(encoder, std::nullopt);
  encoder.skip_heads({"cls"});
  const std::string pooler = (encoder.scope / "pooler.dense").name;
  spec.classifiers = {
      .of_sequence = {{pooler, true, activated_by(Activation::kTanh)}, {"classifier"}},
      .of_tokens = {{"classifier"}}};
  return spec;
}

EncoderSpec make_roberta(const ModelParts& parts) {
  const bool is_english = parts.config.find<std::string>("model_type") == "roberta";
  const EncoderBuilder encoder(parts,
                               {.prefix = "roberta", .vocab_size = is_english ? 50265 : 30522});
  EncoderSpec spec = with_token_types(encoder, read_count(parts.config, "pad_token_id", 1));
  encoder.skip_heads({"lm_head"});
  spec.classifiers = encoder.heads_without_pooler();
  return spec;
}

}  // namespace graft
