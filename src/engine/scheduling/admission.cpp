#include "engine/scheduling/admission.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <span>
#include <utility>

#include "backend/sampling.h"
#include "base/messages.h"
#include "engine/options.h"
#include "lora/lora_adapter.h"
#include "vision/vision.h"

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
  for (const TokenId id : p.logprob_token_ids) require_token("logprob_token_ids", id, vocab_size);
  for (const std::vector<TokenId>& word : p.bad_words) {
    if (word.empty()) throw RequestError("bad_words holds a word of no tokens. Leave it out.");
    for (const TokenId id : word) require_token("bad_words", id, vocab_size);
  }
}

void check_length(const Request& request, const EngineInfo& info) {
  const std::vector<TokenId>& prompt = request.prompt_token_ids;
  if (prompt.empty()) throw RequestError("prompt is empty. Give at least one token.");
  const bool generates = task_of(request) == Task::kGenerate;
  if (std::ssize(prompt) + (generates ? 1 : 0) > info.max_model_len) {
    throw RequestError(
        fmt::format("prompt has {} tokens, which {}: this model's maximum context "
                    "length is {} tokens. Shorten the prompt.",
                    prompt.size(), generates ? "leaves no room to generate" : "is too many",
                    info.max_model_len));
  }
}

std::shared_ptr<const LoraAdapter> check_adapter(const Request& request,
                                                 const ModuleTable& modules) {
  auto adapter = std::dynamic_pointer_cast<const LoraAdapter>(request.adapter);
  if (request.adapter != nullptr && (adapter == nullptr || !adapter->belongs_to(modules))) {
    throw RequestError(kForeignAdapter);
  }
  return adapter;
}

PromptImages take_images(Request& request, const Model& model, const Vision& vision,
                         int vocab_size) {
  const auto token_id =
      request.image_token_id ? request.image_token_id : vision.tokens().feature_token_id;
  if (!token_id) {
    throw RequestError(
        fmt::format("image_token_id is needed, as this model's config has none. Give the "
                    "tokenizer's id for {}.",
                    vision.tokens().feature_token));
  }
  std::vector<std::shared_ptr<const TiledImage>> owned(request.images.size());
  std::ranges::transform(request.images, owned.begin(),
                         [&](const auto& image) { return vision.own(image); });
  std::vector<TokenId>& prompt = request.prompt_token_ids;
  PromptImages images{place_images(owned, prompt, *token_id)};
  // The image token's embedding is never used, and in some models its id is outside the vocabulary.
  if (*token_id >= vocab_size) std::ranges::replace(prompt, *token_id, 0);

  if (model.has_grid_positions()) {
    images.positions = grid_positions(images.placed, static_cast<int>(prompt.size()));
  }
  if (!model.has_bidirectional_images()) return images;
  for (const PlacedImage& placed : images.placed) {
    for (const TokenRange& run : placed.runs) {
      require(run.end - run.begin <= kMaxWholeImageTokens, "images: each", run.end - run.begin,
              fmt::format("at most {} tokens in a row", kMaxWholeImageTokens));
      images.whole.push_back(run);
    }
  }
  return images;
}

// Also sets the keys of the images.
PrefixKeys make_cache_keys(const Sequence& sequence, const std::string& salt, PromptImages& images,
                           const ModuleTable& modules) {
  const auto root_at = [&](int index) {
    const LoraAdapter* adapter = sequence.adapter_at(index);
    return (adapter != nullptr ? adapter->digest() : modules.identity()).with_text(salt);
  };
  PrefixKeys keys{.root = root_at(0)};
  if (const int start = sequence.adapter_start; start > 0) {
    keys.marks.push_back({start, root_at(start)});
  }
  for (PlacedImage& placed : images.placed) {
    placed.key = root_at(placed.begin()).with_value(placed.image->digest());
    for (const TokenRange& run : placed.runs) {
      keys.marks.push_back({run.begin, placed.key.with_value(run.end)});
    }
  }
  return keys;
}

// Builds Sequence::params for a submission's requests. Requests with the same shared_sampling get
// one shared copy.
class SamplingCopies {
 public:
  explicit SamplingCopies(std::span<const TokenId> eos_token_ids) : eos_token_ids_(eos_token_ids) {}

  std::shared_ptr<const SamplingParams> take(Request& request, int vocab_size) {
    if (task_of(request) != Task::kGenerate) return unused_;
    if (!request.shared_sampling) return complete(std::move(request.sampling), vocab_size);
    auto& copy = copies_[{request.shared_sampling, vocab_size}];
    if (!copy) copy = complete(*request.shared_sampling, vocab_size);
    return copy;
  }

 private:
  using Shared = std::shared_ptr<const SamplingParams>;

  [[nodiscard]] Shared complete(SamplingParams params, int vocab_size) const {
    check_sampling(params, vocab_size);
    if (!params.logprob_token_ids.empty()) params.logprobs = params.logprobs.value_or(0);
    if (!params.ignore_eos) {
      std::ranges::copy(eos_token_ids_, std::back_inserter(params.stop_token_ids));
    }
    return std::make_shared<const SamplingParams>(std::move(params));
  }

  std::span<const TokenId> eos_token_ids_;
  Shared unused_ = std::make_shared<const SamplingParams>();
  std::map<std::pair<Shared, int>, Shared> copies_;  // by shared_sampling and vocabulary size
};

std::shared_ptr<Prompt> take_prompt(Request& request, int vocab_size, const EngineOptions& options,
                                    const Model& model) {
  auto prompt = std::make_shared<Prompt>();
  if (!request.images.empty()) {
    prompt->images = take_images(request, model, require_vision(model, options), vocab_size);
  }
  for (const TokenId token : request.prompt_token_ids) require_token("prompt", token, vocab_size);
  prompt->tokens = std::move(request.prompt_token_ids);
  return prompt;
}

}  // namespace

const Vision& require_vision(const Model& model, const EngineOptions& options) {
  if (const Vision* vision = model.vision()) return *vision;
  throw RequestError(
      options.language_model_only
          ? "images are refused under --language-model-only. Send text alone, or drop that flag."
          : "images need a model with a vision tower, and this one has none. Send text alone.");
}

std::vector<std::unique_ptr<Sequence>> make_sequences(std::vector<Request> requests,
                                                      std::span<const RequestId> ids,
                                                      const EngineOptions& options,
                                                      const EngineInfo& info,
                                                      const LoadedModel& loaded) {
  std::vector<std::unique_ptr<Sequence>> sequences;
  SamplingCopies sampling_copies(info.eos_token_ids);
  for (Request& request : requests) {
    require(request.priority == 0 || wants_priorities(options), "priority", request.priority,
            "0 without --scheduling-policy priority");
    const auto adapter = check_adapter(request, loaded.modules());
    const int vocab_size = adapter ? adapter->info().vocab_size : info.vocab_size;
    const PoolingPlan& plan = adapter ? adapter->pooling() : *loaded.modules().pooling();
    check_task(request, plan);
    check_length(request, info);
    std::optional<PoolingJob> job;
    if (task_of(request) != Task::kGenerate)
      job = make_pooling_job(request, plan, info.pad_token_id);
    const auto prompt = take_prompt(request, vocab_size, options, loaded.model());
    const auto params = sampling_copies.take(request, vocab_size);
    const int length = static_cast<int>(prompt->tokens.size());
    const int adapter_start = adapter ? adapter->find_start(prompt->tokens) : 0;

    for (int choice = 0; choice < request.num_choices; ++choice) {
      const RequestId id = ids[sequences.size()];
      sequences.push_back(std::make_unique<Sequence>(
          Sequence{.id = id,
                   .submission_id = ids.front(),
                   .priority = request.priority,
                   .params = params,
                   .adapter = adapter,
                   .seed = params->seed.value_or(mix_seed(options.seed, id)),
                   .choice_index = params->choice_index + choice,
                   .scores_prompt = choice == 0 && params->prompt_logprobs.has_value(),
                   .max_length = length + std::min(params->max_tokens, info.max_model_len - length),
                   .shared_prompt = prompt,
                   .num_prompt_tokens = length,
                   .pooling = job,
                   .adapter_start = adapter_start,
                   .dormant_adapter = adapter ? adapter->dormant() : nullptr,
                   .is_constrained = request.is_constrained,
                   .takes_drafts = !job}));
    }
    const PrefixKeys keys =
        make_cache_keys(*sequences.back(), request.cache_salt, prompt->images, loaded.modules());
    for (const auto& choice : std::span(sequences).last(request.num_choices)) {
      choice->cache.keys = keys;
    }
  }
  return sequences;
}

}  // namespace graft
