#pragma once

#include <cstdint>

#include "ranks/thrown.h"
#include "ranks/wire.h"

// What the front end and rank 0 say to each other. The front end sends the EngineOptions and the
// model's identity, and rank 0 answers call 0 with the EngineInfo. After that:
//
//   to rank 0     Method, CallId, the method's arguments
//   from rank 0   Status, optional CallId, and with that an optional Thrown and the packed result

namespace graft {

using CallId = std::uint64_t;
// An adapter or image that rank 0 keeps for the front end, named by the call that made it.
using Handle = CallId;

enum class Method : std::uint8_t {
  kLoadAdapter,
  kWriteMovedAdapter,
  kFitChannelScales,
  kOriginalParts,
  kLoadChannelScales,
  kPrepareImage,
  kLoadMix,
  kSetActivity,
  // The methods from here on are quick and run in the order sent. Only kSubmit is answered.
  kSubmit,
  kAllowTokens,
  kAbort,
  kResetPrefixCache,
  kRelease,
};

struct Status {
  EngineStats stats;
  std::optional<std::string> failure;
  std::vector<Output> outputs;
};

// A request as sent to rank 0, with handles in place of its adapter and images.
struct SentRequest {
  Request request;
  std::optional<Handle> adapter;
  std::vector<Handle> images;
};

template <class Archive>
void serialize(Archive& archive, SentRequest& sent) {
  auto& [prompt, sampling, adapter, cache_salt, classify, priority, is_constrained, images,
         image_token_id, num_choices, shared_sampling, task, pooling, token_type_ids, replica] =
      sent.request;
  archive(prompt, sampling, sent.adapter, cache_salt, classify, priority, is_constrained,
          sent.images, image_token_id, num_choices, shared_sampling, task, pooling, token_type_ids);
}

GRAFT_MEMBERS(Status, stats, failure, outputs)
GRAFT_MEMBERS(EngineInfo, model_type, vocab_size, max_model_len, eos_token_ids, instruction_set,
              num_threads, weight_bytes, kv_cache_bytes, block_size, num_blocks, notes, warnings,
              pad_token_id, may_be_rescaled, is_awq, fingerprint, image_tokens, device, gpu_name,
              max_num_batched_tokens, lora_memory_bytes, tasks, pooling, num_replicas, num_gpus)
GRAFT_MEMBERS(PoolingParams, dimensions, use_activation, num_skipped_tokens)
GRAFT_MEMBERS(PoolingInfo, embedding_size, token_embedding_size, matryoshka_dimensions, modes,
              normalizes, labels, activation, prompts, default_prompt_name, includes_prompt,
              do_lower_case, is_bidirectional, num_token_types)
GRAFT_MEMBERS(EngineStats, num_running, num_waiting, num_used_blocks, num_steps,
              num_computed_tokens, num_generated_tokens, num_preemptions, num_prefix_queries,
              num_prefix_hits, step_seconds_so_far, num_gathers, num_gathered_bytes, num_drafts,
              num_draft_tokens, num_accepted_tokens_per_position, replica_failures,
              num_retried_requests)
GRAFT_MEMBERS(AdapterInfo, rank, num_modules, size_bytes, warnings, digest, base_model_name,
              vocab_size, num_labels, is_moved, rebase_note, version, tasks, pooling)
GRAFT_MEMBERS(OriginalPart, module, num_rows, fused_is_transposed)
GRAFT_MEMBERS(SamplingParams, max_tokens, min_tokens, temperature, top_k, top_p, min_p,
              repetition_penalty, frequency_penalty, presence_penalty, seed, choice_index,
              stop_token_ids, ignore_eos, logit_bias, allowed_token_ids, logprobs, prompt_logprobs,
              bad_words, logprob_token_ids)
GRAFT_MEMBERS(TokenLogprobs, token_id, logprob, rank, top_token_ids, top_logprobs, chosen_logprobs)
GRAFT_MEMBERS(Output, request_id, token_ids, logprobs, prompt_logprobs, num_cached_tokens,
              finish_reason, error, label_logits, queued_seconds, no_token_allowed, values,
              num_values_per_row)

}  // namespace graft
