// Uses all of the public headers as a program written for version 0.1.0 may. It must keep
// compiling unchanged.

#include <gtest/gtest.h>

#include <type_traits>

#include "graft/adapter.h"
#include "graft/channel_scales.h"
#include "graft/engine.h"
#include "graft/errors.h"
#include "graft/image.h"
#include "graft/inspect.h"
#include "graft/request.h"
#include "support/files.h"

namespace graft::released {

// Each copy names every member that its struct had, and initializes them by position.

AdapterInfo copy(const AdapterInfo& x) {
  return {x.rank,       x.num_modules, x.size_bytes, x.warnings,   x.digest, x.base_model_name,
          x.vocab_size, x.num_labels,  x.is_moved,   x.rebase_note};
}

OriginalPart copy(const OriginalPart& x) { return {x.module, x.num_rows}; }

ChannelScales copy(const ChannelScales& x) {
  return {x.verdict, x.summary, x.checkpoint, x.by_module};
}

EngineOptions copy(const EngineOptions& x) {
  return {x.model,
          x.dtype,
          x.quantization,
          x.kv_cache_dtype,
          x.int8_rounding,
          x.max_model_len,
          x.max_num_seqs,
          x.max_num_batched_tokens,
          x.max_loras,
          x.max_lora_rank,
          x.enable_prefix_caching,
          x.kv_cache_memory_bytes,
          x.num_threads,
          x.instruction_set,
          x.seed,
          x.scheduling_policy,
          x.logprobs_mode,
          x.hf_overrides,
          x.allow_long_max_model_len,
          x.language_model_only,
          x.mm_processor_kwargs,
          x.expert_lora_layout,
          x.tensor_parallel_size,
          x.hostfile,
          x.rank_program,
          x.speculative_config};
}

EngineInfo copy(const EngineInfo& x) {
  return {x.model_type,  x.vocab_size,   x.max_model_len,  x.eos_token_ids,   x.instruction_set,
          x.num_threads, x.weight_bytes, x.kv_cache_bytes, x.block_size,      x.num_blocks,
          x.notes,       x.warnings,     x.pad_token_id,   x.may_be_rescaled, x.is_awq,
          x.fingerprint, x.image_tokens};
}

EngineStats copy(const EngineStats& x) {
  return {x.num_running,         x.num_waiting,         x.num_used_blocks,
          x.num_steps,           x.num_computed_tokens, x.num_generated_tokens,
          x.num_preemptions,     x.num_prefix_queries,  x.num_prefix_hits,
          x.step_seconds_so_far, x.num_gathers,         x.num_gathered_bytes,
          x.num_drafts,          x.num_draft_tokens,    x.num_accepted_tokens_per_position};
}

Pixels copy(const Pixels& x) { return {x.width, x.height, x.rgb}; }

ImageTokens copy(const ImageTokens& x) {
  return {x.marker, x.feature_token, x.feature_token_id, x.placeholder};
}

ImageInfo copy(const ImageInfo& x) { return {x.text, x.num_tokens}; }

Problem copy(const Problem& x) { return {x.fault, x.subject, x.message, x.count}; }

FormatGroup copy(const FormatGroup& x) { return {x.format, x.modules, x.num_parameters}; }

SkippedTensors copy(const SkippedTensors& x) { return {x.reason, x.names}; }

AdapterFacts copy(const AdapterFacts& x) {
  return {x.problems,          x.rank,    x.lora_modules, x.replaced_modules, x.is_untrained,
          x.invocation_tokens, x.warnings};
}

LinearShape copy(const LinearShape& x) { return {x.name, x.outputs, x.inputs}; }

CheckpointFacts copy(const CheckpointFacts& x) {
  return {x.problems,
          x.model_type,
          x.vocab_size,
          x.max_model_len,
          x.eos_token_ids,
          x.formats,
          x.skipped,
          x.assumed,
          x.config_json,
          x.stored_head,
          x.head_equals_embedding,
          x.may_be_rescaled,
          x.is_awq,
          x.stored_bytes,
          x.sequence_bytes,
          x.available_bytes,
          x.adapters,
          x.linears};
}

PathAgreement copy(const PathAgreement& x) {
  return {x.instruction_set, x.errors, x.first_departure, x.kl};
}

MachineLimits copy(const MachineLimits& x) {
  return {x.instruction_set, x.num_threads, x.read_bytes, x.int4, x.int8, x.float32};
}

AttentionWork copy(const AttentionWork& x) {
  return {x.window, x.chunk, x.multiply_adds, x.cache_bytes};
}

TokenWork copy(const TokenWork& x) {
  return {x.int4,         x.int8,          x.float32,     x.weight_bytes,
          x.expert_bytes, x.adapter_bytes, x.state_bytes, x.attention};
}

ModelWork copy(const ModelWork& x) { return {x.unsampled, x.sampled, x.all_expert_bytes}; }

SamplingParams copy(const SamplingParams& x) {
  return {x.max_tokens,
          x.min_tokens,
          x.temperature,
          x.top_k,
          x.top_p,
          x.min_p,
          x.repetition_penalty,
          x.frequency_penalty,
          x.presence_penalty,
          x.seed,
          x.choice_index,
          x.stop_token_ids,
          x.ignore_eos,
          x.logit_bias,
          x.allowed_token_ids,
          x.logprobs,
          x.prompt_logprobs,
          x.bad_words,
          x.logprob_token_ids};
}

Request copy(const Request& x) {
  return {x.prompt_token_ids, x.sampling,       x.adapter, x.cache_salt,    x.classify,
          x.priority,         x.is_constrained, x.images,  x.image_token_id};
}

TokenLogprobs copy(const TokenLogprobs& x) {
  return {x.token_id, x.logprob, x.rank, x.top_token_ids, x.top_logprobs, x.chosen_logprobs};
}

Output copy(const Output& x) {
  return {x.request_id,    x.token_ids, x.logprobs,     x.prompt_logprobs, x.num_cached_tokens,
          x.finish_reason, x.error,     x.label_logits, x.queued_seconds};
}

namespace {

using Path = std::filesystem::path;
using Paths = std::vector<Path>;
using AdapterPointer = std::shared_ptr<const Adapter>;

template <class Result, auto Function, class... Arguments>
constexpr bool kTakes = std::is_invocable_r_v<Result, decltype(Function), Arguments...>;

static_assert(
    kTakes<AdapterPointer, &Engine::load_adapter, const Engine&, Path, const ChannelScales*>);
static_assert(kTakes<AdapterPointer, &Engine::write_moved_adapter, const Engine&, Path,
                     ChannelScales, Path, std::string>);
static_assert(kTakes<ChannelScales, &Engine::fit_channel_scales, const Engine&, Path>);
static_assert(kTakes<ChannelScales, &Engine::load_channel_scales, const Engine&, Path>);
static_assert(kTakes<std::vector<OriginalPart>, &Engine::original_parts, const Engine&>);
static_assert(kTakes<std::shared_ptr<const Image>, &Engine::prepare_image, const Engine&, Pixels,
                     std::string>);
static_assert(kTakes<std::vector<RequestId>, &Engine::submit, Engine&, std::vector<Request>>);
static_assert(kTakes<void, &Engine::allow_tokens, Engine&, RequestId, std::vector<std::uint32_t>>);
static_assert(kTakes<void, &Engine::abort, Engine&, RequestId>);
static_assert(kTakes<std::vector<Output>, &Engine::poll, Engine&, std::chrono::milliseconds>);
static_assert(kTakes<int, &Engine::output_fd, const Engine&>);
static_assert(kTakes<EngineStats, &Engine::stats, const Engine&>);
static_assert(kTakes<std::optional<std::string>, &Engine::failure, const Engine&>);
static_assert(kTakes<void, &Engine::reset_prefix_cache, Engine&>);
static_assert(kTakes<void, &Engine::stop, Engine&>);
static_assert(kTakes<void, &ChannelScales::save, const ChannelScales&, Path>);
static_assert(kTakes<ImageInfo, &Image::info, const Image&>);
static_assert(kTakes<Fault, &Error::fault, const Error&>);
static_assert(kTakes<std::string, &Error::subject, const Error&>);
static_assert(kTakes<CheckpointFacts, &inspect_checkpoint, EngineOptions, Paths, bool>);
static_assert(kTakes<PathAgreement, &compare_paths, EngineOptions, std::vector<TokenId>, Path>);
static_assert(kTakes<MachineLimits, &measure_limits, EngineOptions>);
static_assert(kTakes<ModelWork, &count_work, EngineOptions, Paths>);

template <class... Errors>
constexpr bool kAreErrors = (std::is_base_of_v<Error, Errors> && ...);
static_assert(
    kAreErrors<OptionError, CheckpointError, AdapterError, RequestError, EngineStoppedError>);

template <auto... Values>
constexpr bool count_from_zero() {
  int expected = 0;
  return ((static_cast<int>(Values) == expected++) && ...);
}
static_assert(count_from_zero<FinishReason::kStop, FinishReason::kLength, FinishReason::kAbort,
                              FinishReason::kError>());
static_assert(count_from_zero<ChannelScales::Verdict::kRescaled, ChannelScales::Verdict::kUnchanged,
                              ChannelScales::Verdict::kOtherModel>());
static_assert(count_from_zero<Fault::kOther, Fault::kMissingFile, Fault::kTruncatedFile,
                              Fault::kCorruptFile, Fault::kInvalidConfig, Fault::kUnsupported,
                              Fault::kMissingTensor, Fault::kExtraTensor, Fault::kConfigMismatch,
                              Fault::kInvalidTensor, Fault::kNotFinite, Fault::kGptqVersion>());

TEST(ReleasedApi, RunsAProgramThatInitializesByPosition) {
  Engine engine(copy(EngineOptions{
      .model = test::fixture("models/llama"), .max_model_len = 20, .num_threads = 1}));
  const Request request{.prompt_token_ids = {5, 6, 7},
                        .sampling = copy(SamplingParams{.max_tokens = 4, .ignore_eos = true}),
                        .adapter = engine.load_adapter(test::fixture("adapters/llama-r8"))};
  const Output output = copy(engine.generate({copy(request)}).front());
  EXPECT_EQ(output.token_ids.size(), 4);
  EXPECT_EQ(output.finish_reason, FinishReason::kLength);
  EXPECT_EQ(copy(engine.info()).max_model_len, 20);
  EXPECT_EQ(copy(request.adapter->info()).rank, 8);
  EXPECT_TRUE(engine.poll().empty());
}

}  // namespace
}  // namespace graft::released
