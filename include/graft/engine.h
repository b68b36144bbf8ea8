#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "graft/adapter.h"
#include "graft/channel_scales.h"
#include "graft/errors.h"
#include "graft/image.h"
#include "graft/request.h"

namespace graft {

// The options are listed, with their defaults and meanings, in engine_options.inc.
struct EngineOptions {
#define GRAFT_OPTION(Type, name, default_value, help) Type name = default_value;
#include "graft/engine_options.inc"
#undef GRAFT_OPTION
};

// What was loaded and how the engine was sized. Fixed at start.
struct EngineInfo {
  std::string model_type;
  int vocab_size = 0;
  int max_model_len = 0;
  // Every id that config.json or generation_config.json lists.
  std::vector<TokenId> eos_token_ids;
  // "reference" on the reference backend, and a name such as "cuda_sm90_wgmma" on a GPU.
  std::string instruction_set;
  int num_threads = 0;
  std::size_t weight_bytes = 0;
  std::size_t kv_cache_bytes = 0;  // with the states of recurrent layers
  int block_size = 0;              // tokens in a cache block
  // The total over all block pools. Layers with different attention windows have separate pools.
  int num_blocks = 0;
  // Lines for a log: formats, skipped tensors, assumed config values, the process's limits.
  std::vector<std::string> notes;
  std::vector<std::string> warnings;
  std::optional<TokenId> pad_token_id;  // config.json's
  // Whether the checkpoint's quantization method can fold channel scales into the weights, and
  // whether it is AWQ, which always does.
  bool may_be_rescaled = false;
  bool is_awq = false;
  // 32 hex digits that depend on the checkpoint's tensors, not on its path or on any option.
  std::string fingerprint;
  std::optional<ImageTokens> image_tokens;  // unset if the engine takes no images
  std::string device = "cpu";               // or "cuda"
  std::string gpu_name;                     // empty on the CPU
  int max_num_batched_tokens = 0;
  // The memory that a GPU keeps free for adapters. Unset on the CPU.
  std::optional<std::size_t> lora_memory_bytes;
  // What a request with no adapter may ask for. The first, if any, is what the model is for.
  std::vector<Task> tasks;
  PoolingInfo pooling;
  // The replicas that started. Threads, bytes of weights and cache, and blocks are their sums.
  int num_replicas = 1;
  int num_gpus = 0;  // that the engine could see, if it runs on one
};

// As of the end of the latest step. Counts of steps, tokens and preemptions are totals since start.
struct EngineStats {
  int num_running = 0;
  int num_waiting = 0;
  int num_used_blocks = 0;  // held by requests; blocks that are merely cached do not count
  std::uint64_t num_steps = 0;
  std::uint64_t num_computed_tokens = 0;
  std::uint64_t num_generated_tokens = 0;
  std::uint64_t num_preemptions = 0;
  // With prefix caching on: the prompt tokens of all requests that have produced their first
  // output, and how many of those tokens were cache hits.
  std::uint64_t num_prefix_queries = 0;
  std::uint64_t num_prefix_hits = 0;
  // How long the step in progress has run, as of now. 0 while the engine is idle.
  double step_seconds_so_far = 0.0;
  // With tensor parallelism: the number of all-gathers, and their bytes summed over all ranks.
  std::uint64_t num_gathers = 0;
  std::uint64_t num_gathered_bytes = 0;
  // With speculative decoding: the number of drafts, of draft tokens, and of accepted tokens at
  // each position in a draft. The vector is empty without speculative decoding.
  std::uint64_t num_drafts = 0;
  std::uint64_t num_draft_tokens = 0;
  std::vector<std::uint64_t> num_accepted_tokens_per_position;
  // With replicas: for each, why it is lost, or an empty string. The counts above are their sums.
  std::vector<std::string> replica_failures;
  std::uint64_t num_retried_requests = 0;  // that moved from a lost replica to another
};

// A model and a step loop that runs it on threads of its own. Every method may be called from any
// thread. A request's outputs are bit-identical whatever else the engine is doing.
class Engine {
 public:
  // Loads the model. Throws CheckpointError or OptionError.
  explicit Engine(const EngineOptions& options);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  [[nodiscard]] const EngineInfo& info() const;

  // Reads a PEFT folder on the calling thread, while the engine keeps serving. With `scales`, the
  // adapter is assumed to have been trained on the original model, and is rebased onto this
  // checkpoint. Throws AdapterError, also if a GPU has no room for it, or EngineStoppedError if the
  // GPU has failed.
  [[nodiscard]] std::shared_ptr<const Adapter> load_adapter(
      const std::filesystem::path& folder, const ChannelScales* scales = nullptr) const;

  // Reads the members as load_adapter() does, and makes one adapter whose LoRA is the weighted sum
  // of theirs, like PEFT's add_weighted_adapter with combination_type="cat". Its rank is the sum of
  // their ranks, and their order does not matter. Throws as load_adapter() does, also if a member
  // changes anything that does not add up, as DoRA, aLoRA and saved modules do.
  [[nodiscard]] std::shared_ptr<const Adapter> load_mix(
      const std::vector<MixMember>& members) const;

  // Loads and rebases as load_adapter() does, and writes the result as PEFT's two files into the
  // existing folder `out`. The written adapter names `base_model_name` as its base, and is not
  // rebased again when served on this checkpoint.
  std::shared_ptr<const Adapter> write_moved_adapter(const std::filesystem::path& folder,
                                                     const ChannelScales& scales,
                                                     const std::filesystem::path& out,
                                                     const std::string& base_model_name) const;

  // Fits channel scales by comparing the checkpoint with the model that it was made from. The
  // folder `original` needs only the original_parts(), or all of a part's tensors if that part is
  // quantized. Throws CheckpointError.
  [[nodiscard]] ChannelScales fit_channel_scales(const std::filesystem::path& original) const;
  [[nodiscard]] std::vector<OriginalPart> original_parts() const;
  // Throws AdapterError if the file is damaged, of another version, or for another checkpoint.
  [[nodiscard]] ChannelScales load_channel_scales(const std::filesystem::path& file) const;

  // Resizes and tiles an image on the calling thread. The JSON object, if any, overrides
  // EngineOptions::mm_processor_kwargs for it. Throws RequestError.
  [[nodiscard]] std::shared_ptr<const Image> prepare_image(
      const Pixels& pixels, const std::string& mm_processor_kwargs = {}) const;

  // Queues all of the requests at once, or throws RequestError and queues none. Returns an id for
  // each choice of each, in order.
  std::vector<RequestId> submit(std::vector<Request> requests);

  // Sets the mask for a constrained request's next token. Token i is allowed if bit i % 32 of word
  // i / 32 is set; tokens beyond the mask are not. An empty mask lifts the constraint permanently.
  // While a request waits for its mask, the engine computes it up to its logits and keeps it in the
  // running queue, and other requests continue. Does nothing if the request has ended or is not
  // constrained.
  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask);

  // Ends a request before the next step. Does nothing if it has ended already.
  void abort(RequestId id);

  // Takes what has been produced, at most one Output per request, waiting up to `timeout` if there
  // is nothing yet.
  std::vector<Output> poll(std::chrono::milliseconds timeout = {});

  // A file descriptor for event loops, readable while poll() has something. Do not read or close
  // it.
  [[nodiscard]] int output_fd() const;

  // Runs requests to completion and returns one whole Output for each choice, in order. poll()
  // never returns these outputs, and still returns those of other requests. The requests must not
  // be constrained.
  std::vector<Output> generate(std::vector<Request> requests);

  [[nodiscard]] EngineStats stats() const;

  // Why the engine takes no more requests, or nothing while it does. Never waits for a step.
  [[nodiscard]] std::optional<std::string> failure() const;

  // Forgets every cached prefix, before any request that is submitted later starts.
  void reset_prefix_cache();

  // Waits for the step in progress, and starts no other until resume(). Requests keep their place,
  // and can still be submitted and aborted. Adapters can be loaded.
  void pause();
  // Pauses, and returns the memory of the KV cache and recurrent states to the system or the GPU's
  // driver. Weights and adapters stay. Open requests are recomputed later, with the same outputs.
  void sleep();
  // Ends a pause or a sleep. Throws OptionError, and sleeps on, if the cache no longer fits.
  void resume();

  // Aborts every open request and ends the step loop. The destructor does the same.
  void stop();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace graft
