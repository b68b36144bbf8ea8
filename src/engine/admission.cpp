#include "engine/admission.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "backend/host/sampler.h"
#include "lora/lora_adapter.h"

namespace graft {
namespace {

// Written so that a NaN fails `is_valid`.
template <class T>
void require(bool is_valid, std::string_view field, T value, std::string_view rule) {
  if (!is_valid) throw RequestError(fmt::format("{} must be {}, but is {}.", field, rule, value));
}

void require_token(std::string_view field, TokenId id, int vocab_size) {
  if (id >= 0 && id < vocab_size) return;
  throw RequestError(fmt::format(
      "{} holds the token id {}, but the model's ids run from 0 to {}. Use this model's tokenizer.",
      field, id, vocab_size - 1));
}

void check_sampling(const SamplingParams& p, int vocab_size) {
  require(p.max_tokens >= 1, "max_tokens", p.max_tokens, "at least 1");
  require(p.min_tokens >= 0 && p.min_tokens <= p.max_tokens, "min_tokens", p.min_tokens,
          "from 0 to max_tokens");
  require(p.temperature >= 0 && std::isfinite(p.temperature), "temperature", p.temperature,
          "finite and not negative");
  require(p.top_k >= -1, "top_k", p.top_k, "positive, or 0 or -1 for off");
  require(p.top_p > 0 && p.top_p <= 1, "top_p", p.top_p, "above 0 and at most 1");
  require(p.min_p >= 0 && p.min_p <= 1, "min_p", p.min_p, "from 0 to 1");
  require(p.repetition_penalty > 0 && std::isfinite(p.repetition_penalty), "repetition_penalty",
          p.repetition_penalty, "finite and above 0");
  require(std::abs(p.frequency_penalty) <= 2, "frequency_penalty", p.frequency_penalty,
          "from -2 to 2");
  require(std::abs(p.presence_penalty) <= 2, "presence_penalty", p.presence_penalty,
          "from -2 to 2");
  require(p.logprobs.value_or(0) >= 0, "logprobs", p.logprobs.value_or(0), "0 or more");
  require(p.prompt_logprobs.value_or(0) >= 0, "prompt_logprobs", p.prompt_logprobs.value_or(0),
          "0 or more");
  for (const auto& [id, bias] : p.logit_bias) {
    require_token("logit_bias", id, vocab_size);
    require(std::isfinite(bias), "logit_bias", bias, "finite");
  }
  for (const TokenId id : p.allowed_token_ids) require_token("allowed_token_ids", id, vocab_size);
}

void check_prompt(const std::vector<TokenId>& prompt, const EngineInfo& info) {
  if (prompt.empty()) throw RequestError("prompt is empty. Give at least one token.");
  if (std::ssize(prompt) >= info.max_model_len) {
    throw RequestError(fmt::format(
        "prompt has {} tokens, which leaves no room to generate: this model's maximum context "
        "length is {} tokens. Shorten the prompt.",
        prompt.size(), info.max_model_len));
  }
  for (const TokenId id : prompt) require_token("prompt", id, info.vocab_size);
}

std::shared_ptr<const LoraAdapter> check_adapter(const Request& request,
                                                 const ModuleTable& modules) {
  auto adapter = std::dynamic_pointer_cast<const LoraAdapter>(request.adapter);
  if (request.adapter != nullptr && (adapter == nullptr || !adapter->belongs_to(modules))) {
    throw RequestError(
        "adapter was not loaded by this engine. Load it with this one's load_adapter.");
  }
  return adapter;
}

}  // namespace

std::unique_ptr<Sequence> make_sequence(Request request, RequestId id, std::uint64_t engine_seed,
                                        const EngineInfo& info, const ModuleTable& modules) {
  check_prompt(request.prompt_token_ids, info);
  check_sampling(request.sampling, info.vocab_size);

  auto sequence = std::make_unique<Sequence>();
  sequence->id = id;
  sequence->adapter = check_adapter(request, modules);
  sequence->tokens = std::move(request.prompt_token_ids);
  sequence->num_prompt_tokens = sequence->num_tokens();
  sequence->params = std::move(request.sampling);

  const SamplingParams& params = sequence->params;
  sequence->seed = params.seed.value_or(mix_seed(engine_seed, id));
  sequence->max_length = sequence->num_tokens() +
                         std::min(params.max_tokens, info.max_model_len - sequence->num_tokens());
  sequence->stop_token_ids = params.stop_token_ids;
  if (!params.ignore_eos) {
    std::ranges::copy(info.eos_token_ids, std::back_inserter(sequence->stop_token_ids));
  }
  sequence->cache_root = (sequence->adapter ? sequence->adapter->digest() : modules.identity())
                             .with_text(request.cache_salt);
  return sequence;
}

}  // namespace graft
