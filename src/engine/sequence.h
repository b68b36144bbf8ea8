#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"
#include "graft/request.h"

namespace graft {

class LoraAdapter;

// A request on its way through the engine.
struct Sequence {
  RequestId id = 0;
  SamplingParams params;
  std::shared_ptr<const LoraAdapter> adapter;
  std::uint64_t seed = 0;
  std::vector<TokenId> stop_token_ids;  // end-of-sequence ids included, where they apply
  int max_length = 0;                   // prompt and output

  std::vector<TokenId> tokens;  // the prompt, then the output
  int num_prompt_tokens = 0;
  std::vector<TokenLogprobs> prompt_logprobs;  // so far, until they are sent

  bool classify = false;  // one step gives label logits, and no token
  // The first token that `adapter` is switched on for. Only an aLoRA starts after 0, if ever, and
  // `adapter_digest` then enters the cache keys from that token's block on.
  int adapter_start = 0;
  Digest adapter_digest;

  // The scheduler's state. Tokens before num_computed have their keys and values in `blocks`.
  int num_computed = 0;
  int num_cached_tokens = 0;
  bool has_run = false;
  std::vector<BlockId> blocks;
  Digest cache_root;               // covers all that shapes the cache, other than the tokens
  std::vector<Digest> block_keys;  // of the first full blocks

  [[nodiscard]] int num_tokens() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] std::span<const TokenId> prompt() const {
    return std::span(tokens).first(num_prompt_tokens);
  }
  [[nodiscard]] std::span<const TokenId> output() const {
    return std::span(tokens).subspan(num_prompt_tokens);
  }

  // The first token whose logits are still needed. The cache may stand in only for earlier ones.
  [[nodiscard]] int first_wanted_index() const {
    const bool is_scoring_prompt = params.prompt_logprobs && num_tokens() == num_prompt_tokens;
    return is_scoring_prompt ? static_cast<int>(prompt_logprobs.size()) : num_tokens() - 1;
  }
};

// Tokens [begin, end) of a sequence, to be computed in one step.
struct Chunk {
  Sequence* sequence = nullptr;
  int begin = 0;
  int end = 0;
};

}  // namespace graft
