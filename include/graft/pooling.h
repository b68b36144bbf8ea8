#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace graft {

// What a request asks for. Every task but kGenerate is a pooling task: it gives Output::values, and
// no tokens.
enum class Task {
  kGenerate,
  kEmbed,          // one vector
  kClassify,       // one score for each label; a cross-encoder or reward model has one label
  kTokenEmbed,     // a vector for each token
  kTokenClassify,  // for each token, one score for each label
};

struct PoolingParams {
  // Keeps this many leading values of an embedding, before it is normalized.
  std::optional<int> dimensions;
  // Whether to normalize an embedding, or to apply PoolingInfo::activation to the labels' logits.
  // Unset: as the model does.
  std::optional<bool> use_activation;
  // Leading tokens that the model reads, but that are not pooled and get no values of their own.
  int num_skipped_tokens = 0;
};

// How a model, or a model with an adapter, turns hidden states into values.
struct PoolingInfo {
  // The number of values that kEmbed gives, and that kTokenEmbed gives for each token.
  int embedding_size = 0;
  int token_embedding_size = 0;
  // The only values that PoolingParams::dimensions may take. Empty allows any up to the size.
  std::vector<int> matryoshka_dimensions;
  // Of cls, lasttoken, mean, max, mean_sqrt_len_tokens and weightedmean, in the order in which
  // their results are concatenated.
  std::vector<std::string> modes;
  bool normalizes = false;  // whether embeddings have unit length by default

  std::vector<std::string> labels;  // empty without a classification head
  std::string activation;           // of the labels' logits: softmax, sigmoid or identity

  // The engine takes token ids, so the next four are for the caller to apply. `prompts` holds, by
  // name, texts to put before an input.
  std::map<std::string, std::string> prompts;
  std::string default_prompt_name;  // may be empty
  // If false, a prompt's tokens belong in PoolingParams::num_skipped_tokens.
  bool includes_prompt = true;
  bool do_lower_case = false;

  // Whether each token sees later ones too. Such a model has no KV cache.
  bool is_bidirectional = false;
  // Request::token_type_ids must be less than this. If it is 0, they are ignored.
  int num_token_types = 0;
};

}  // namespace graft
