#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graft/adapter.h"
#include "graft/image.h"
#include "graft/pooling.h"

namespace graft {

using TokenId = std::int32_t;
using RequestId = std::uint64_t;

// How tokens are chosen. The fields mean what they mean in vLLM, and apply in vLLM's order: a
// mask, allowed ids, bad words, min_tokens, logit_bias, penalties, temperature, min_p, top_k,
// top_p.
struct SamplingParams {
  // At least 1. Generation also ends when prompt and output together reach max_model_len.
  int max_tokens = 16;
  // End-of-sequence and stop tokens cannot be chosen until this many tokens exist.
  int min_tokens = 0;
  float temperature = 1.0F;  // 0 is greedy
  int top_k = 0;             // 0 or -1 is off
  float top_p = 1.0F;
  float min_p = 0.0F;
  float repetition_penalty = 1.0F;
  float frequency_penalty = 0.0F;
  float presence_penalty = 0.0F;
  // A draw depends only on the seed, choice_index and the position. Without a seed, one is derived
  // from the engine's seed and the request's id.
  std::optional<std::uint64_t> seed;
  // Tells apart several samples for one prompt and seed.
  int choice_index = 0;
  // These always end generation. So do EngineInfo::eos_token_ids, unless ignore_eos is set.
  std::vector<TokenId> stop_token_ids;
  bool ignore_eos = false;
  std::map<TokenId, float> logit_bias;
  std::vector<TokenId> allowed_token_ids;  // empty allows all
  // If set, each generated token comes with its logprob and this many of the best candidates.
  std::optional<int> logprobs;
  // The same for the prompt's tokens. Such a request does not read the prefix cache.
  std::optional<int> prompt_logprobs;
  // Token sequences to ban. A sequence's last token is banned whenever the output ends with all of
  // its preceding tokens.
  std::vector<std::vector<TokenId>> bad_words;
  // Each generated token also comes with the logprobs of these, whether or not `logprobs` is set.
  std::vector<TokenId> logprob_token_ids;
};

struct Request {
  std::vector<TokenId> prompt_token_ids;
  SamplingParams sampling;
  // Null for the base model. The request keeps its adapter alive until it ends.
  std::shared_ptr<const Adapter> adapter;
  // Requests share cached prefixes only if their salts are equal.
  std::string cache_salt;
  // The same as a `task` of kClassify.
  bool classify = false;
  // Lower goes first. Only the "priority" scheduling policy takes anything but 0.
  std::int64_t priority = 0;
  // If set, each output token is sampled only once Engine::allow_tokens has given its mask.
  bool is_constrained = false;
  // From Engine::prepare_image. The images fill the prompt's `image_token_id` tokens in order,
  // ImageInfo::num_tokens each, and must fill all of them. In a request without images,
  // `image_token_id` is an ordinary token.
  std::vector<std::shared_ptr<const Image>> images;
  std::optional<TokenId> image_token_id;  // unset: ImageTokens::feature_token_id
  // The number of samples of the prompt. Each has its own id and outputs, and choice_index counts
  // up from one to the next. Only the first gets prompt_logprobs.
  int num_choices = 1;
  // If set, it is used in place of `sampling`. The engine holds one copy for all the requests of a
  // submission that point to it.
  std::shared_ptr<const SamplingParams> shared_sampling;
  // One of the adapter's AdapterInfo::tasks, or else of EngineInfo::tasks. A pooling task reads
  // `pooling` in place of `sampling`, and has one Output.
  Task task = Task::kGenerate;
  PoolingParams pooling;
  // For each token, which text of a pair it belongs to. Empty: all 0.
  std::vector<int> token_type_ids;
  // The replica to run on, if there is one of that number and it is not lost.
  std::optional<int> replica;
};

// The distribution at one position. By default it is the model's own, before any bias, penalty or
// temperature; see EngineOptions::logprobs_mode. A token that is ruled out has minus infinity.
struct TokenLogprobs {
  TokenId token_id = 0;  // the token at this position
  float logprob = 0.0F;
  int rank = 0;  // 1 for the likeliest token
  // The best candidates, best first. Of two equal ones, the lower id comes first.
  std::vector<TokenId> top_token_ids;
  std::vector<float> top_logprobs;
  std::vector<float> chosen_logprobs;  // one for each of SamplingParams::logprob_token_ids

  bool operator==(const TokenLogprobs&) const = default;
};

enum class FinishReason {
  kStop,    // the last token is a stop or end-of-sequence token
  kLength,  // max_tokens or max_model_len was reached
  kAbort,
  kError,
};

// What one request has produced since its previous Output.
struct Output {
  RequestId request_id = 0;
  std::vector<TokenId> token_ids;
  // One for each of token_ids, if the request asked for them.
  std::vector<TokenLogprobs> logprobs;
  // One for each prompt token but the first. They all come with the first generated token.
  std::vector<TokenLogprobs> prompt_logprobs;
  // How many prompt tokens the prefix cache supplied, counting whole blocks only.
  int num_cached_tokens = 0;
  // Set on the last Output of a request. Every request gets exactly one such Output.
  std::optional<FinishReason> finish_reason;
  std::string error;  // the cause, with kError
  // With Task::kClassify: the values before any activation.
  std::vector<float> label_logits;
  // From submission until it was first scheduled, or until it ended if it never was.
  double queued_seconds = 0.0;
  // With kError: the request's own sampling parameters and mask ruled out every token.
  bool no_token_allowed = false;
  // A pooling task's result, row by row: one row, or one for each token.
  std::vector<float> values;
  int num_values_per_row = 0;
};

}  // namespace graft
