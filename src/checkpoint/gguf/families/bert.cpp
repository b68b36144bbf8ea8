// BERT, as which the converter also writes DistilBERT, RoBERTa and XLM-RoBERTa. It drops the first
// rows of RoBERTa's position table, so that positions count from 0.

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"

namespace graft::gguf {
namespace {

void read_bert_classifier(ConfigBuilder& builder) {
  const auto labels = builder.find<std::vector<std::string>>("classifier.output_labels");
  const StoredTensor* first = builder.tensor("cls.weight");
  const StoredTensor* last = builder.tensor("cls.output.weight");
  if (first == nullptr && last == nullptr) return;
  if (first == nullptr || last == nullptr) {
    (first != nullptr ? first : last)
        ->fail(
            "is half of a classifier, whose pooler the converter dropped, so its scores would be "
            "wrong. Serve the original checkpoint.",
            Fault::kMissingTensor);
  }
  builder.config["architectures"] = {"BertForSequenceClassification"};
  for (int index = 0; labels && index < std::ssize(*labels); ++index) {
    builder.config["id2label"][std::to_string(index)] = (*labels)[index];
  }
}

}  // namespace

void read_bert(ConfigBuilder& builder) {
  Json& config = builder.config;
  builder.expect("attention.causal", false);
  builder.expect("attention.head_count_kv", builder.size("attention.head_count"));
  if (const StoredTensor* types = builder.tensor("token_types.weight")) {
    config["model_type"] = "bert";
    config["type_vocab_size"] = types->shape.size() > 1 ? types->shape[0] : 1;
    builder.copy({{"feed_forward_length", "intermediate_size"},
                  {"attention.head_count", "num_attention_heads"},
                  {"attention.layer_norm_epsilon", "layer_norm_eps"}});
  } else {
    config["model_type"] = "distilbert";
    builder.copy({{"embedding_length", "dim"},
                  {"feed_forward_length", "hidden_dim"},
                  {"block_count", "n_layers"},
                  {"attention.head_count", "n_heads"}});
    builder.expect("attention.layer_norm_epsilon", 1e-12);
  }
  read_bert_classifier(builder);
}

Layout bert_layout(const Config& config) {
  Layout layout{.layers = "encoder.layer",
                .outer = {{"token_embd", "embeddings.word_embeddings"},
                          {"position_embd", "embeddings.position_embeddings"},
                          {"token_types", "embeddings.token_type_embeddings", Rule::Change::kRow},
                          {"token_embd_norm", "embeddings.LayerNorm"},
                          {"cls.output", "classifier"},
                          {"cls", "pooler.dense"}},
                .inner = {{"attn_q", "attention.self.query"},
                          {"attn_k", "attention.self.key"},
                          {"attn_v", "attention.self.value"},
                          {"attn_output", "attention.output.dense"},
                          {"attn_output_norm", "attention.output.LayerNorm"},
                          {"ffn_up", "intermediate.dense"},
                          {"ffn_down", "output.dense"},
                          {"layer_output_norm", "output.LayerNorm"}}};
  if (config.find<std::string>("model_type") != "distilbert") return layout;
  layout.layers = "transformer.layer";
  layout.outer.back().name = "pre_classifier";
  layout.set({{"attn_q", "attention.q_lin"},
              {"attn_k", "attention.k_lin"},
              {"attn_v", "attention.v_lin"},
              {"attn_output", "attention.out_lin"},
              {"attn_output_norm", "sa_layer_norm"},
              {"ffn_up", "ffn.lin1"},
              {"ffn_down", "ffn.lin2"},
              {"layer_output_norm", "output_layer_norm"}});
  return layout;
}

}  // namespace graft::gguf
