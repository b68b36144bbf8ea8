#include "graft/engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>

#include "base/process_limits.h"
#include "base/text.h"
#include "engine/admission.h"
#include "engine/loaded_model.h"
#include "engine/memory_plan.h"
#include "engine/options.h"
#include "engine/step_loop.h"
#include "lora/fit_scales.h"
#include "lora/load_adapter.h"
#include "lora/scales_file.h"

namespace graft {
namespace {

const EngineOptions& checked(const EngineOptions& options) {
  check_options(options);
  return options;
}

int whole_image_tokens(const Model& model) {
  return model.vision() != nullptr && model.sees_whole_images() ? kMaxWholeImageTokens : 0;
}

// An upper estimate: a layer keeps a few tensors of the widest size, and a dozen narrower ones.
std::size_t estimate_step_bytes(const EngineOptions& options, const LoadedModel& loaded) {
  int widest = 0;
  int hidden_size = 0;
  for (const Module& module : loaded.modules().all()) {
    if (module.kind == Module::Kind::kLinear) widest = std::max(widest, module.rows);
    if (module.kind == Module::Kind::kHead) hidden_size = module.cols;
  }
  const std::size_t floats_per_token = product(4, widest) + product(12, hidden_size);
  const std::size_t num_tokens = std::min<std::size_t>(
      product(options.max_num_batched_tokens) + whole_image_tokens(loaded.model()),
      product(options.max_num_seqs,
              options.max_model_len.value_or(loaded.model().max_positions())));
  return (num_tokens * floats_per_token + product(kLogitRows, loaded.model().vocab_size())) *
         sizeof(float);
}

MemoryFacts gather_facts(const EngineOptions& options, const ProcessLimits& limits,
                         const LoadedModel& loaded) {
  return {limits.memory_available_bytes,
          loaded.modules().size_bytes(),
          estimate_step_bytes(options, loaded),
          loaded.cache_plan().costs(loaded.backend()),
          loaded.model().max_positions(),
          std::max(options.max_num_batched_tokens, whole_image_tokens(loaded.model()))};
}

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& engine_options)
      : options(checked(engine_options)),
        limits(probe_process_limits()),
        pool(options.num_threads.value_or(limits.num_compute_threads())),
        loaded(options, pool, limits.memory_available_bytes),
        plan(plan_memory(options, gather_facts(options, limits, loaded))),
        info(make_info()),
        loop(
            Runner(loaded.model(), loaded.backend(),
                   KvCache(loaded.cache_plan(), loaded.backend(), plan.cache),
                   logprobs_mode_of(options)),
            FeatureSupply(loaded.model().vision(), loaded.backend(), options.enable_prefix_caching),
            {plan.cache, plan.max_num_seqs, options.max_num_batched_tokens, options.max_loras,
             options.enable_prefix_caching},
            outbox) {}

  // `is_awaited` keeps the outputs from poll().
  std::vector<RequestId> submit(std::vector<Request> requests, bool is_awaited) {
    RequestId id = next_id.fetch_add(requests.size());
    std::vector<RequestId> ids;
    std::vector<std::unique_ptr<Sequence>> sequences;
    for (Request& request : requests) {
      sequences.push_back(make_sequence(std::move(request), id, options, info, loaded));
      ids.push_back(id++);
    }
    if (is_awaited) outbox.reserve(ids);
    loop.submit(std::move(sequences));
    return ids;
  }

  EngineOptions options;
  ProcessLimits limits;
  ThreadPool pool;
  LoadedModel loaded;
  MemoryPlan plan;
  EngineInfo info;
  std::atomic<RequestId> next_id = 1;
  Outbox outbox;
  StepLoop loop;

 private:
  [[nodiscard]] EngineInfo make_info() const {
    EngineInfo made{
        .num_threads = pool.num_threads(), .block_size = kBlockSize, .notes = {limits.describe()}};
    loaded.describe(made);
    made.max_model_len = plan.max_model_len;
    made.kv_cache_bytes = plan.cache_bytes;
    for (const CacheSize::Group& group : plan.cache.groups) made.num_blocks += group.num_blocks;
    if (plan.cache.num_slots > 0) {
      made.notes.push_back(fmt::format(
          "The cache has room for {} recurrent states of {}, so up to {} sequences run at once.",
          plan.cache.num_slots,
          format_bytes(loaded.cache_plan().costs(loaded.backend()).slot_bytes), plan.max_num_seqs));
    }
    if (plan.warning) made.warnings.push_back(*plan.warning);
    return made;
  }
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Engine::~Engine() = default;

const EngineInfo& Engine::info() const { return impl_->info; }

std::shared_ptr<const Adapter> Engine::load_adapter(const std::filesystem::path& folder,
                                                    const ChannelScales* scales) const {
  return graft::load_adapter(folder, impl_->loaded.modules(), impl_->options.max_lora_rank, scales,
                             impl_->options.expert_lora_layout);
}

std::shared_ptr<const Adapter> Engine::write_moved_adapter(
    const std::filesystem::path& folder, const ChannelScales& scales,
    const std::filesystem::path& out, const std::string& base_model_name) const {
  return graft::write_moved_adapter(folder, impl_->loaded.modules(), scales, out, base_model_name,
                                    impl_->options.expert_lora_layout);
}

ChannelScales Engine::fit_channel_scales(const std::filesystem::path& original) const {
  return graft::fit_channel_scales(original, impl_->loaded.modules());
}

std::vector<OriginalPart> Engine::original_parts() const {
  return graft::original_parts(impl_->loaded.modules());
}

ChannelScales Engine::load_channel_scales(const std::filesystem::path& file) const {
  return graft::load_channel_scales(file, impl_->loaded.modules());
}

std::shared_ptr<const Image> Engine::prepare_image(const Pixels& pixels,
                                                   const std::string& mm_processor_kwargs) const {
  return require_vision(impl_->loaded.model(), impl_->options).prepare(pixels, mm_processor_kwargs);
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  return impl_->submit(std::move(requests), false);
}

std::vector<Output> Engine::generate(std::vector<Request> requests) {
  if (std::ranges::any_of(requests, &Request::is_constrained)) {
    throw RequestError("is_constrained needs a mask for each token. Use submit() and poll().");
  }
  std::vector<Output> outputs;
  for (const RequestId id : impl_->submit(std::move(requests), true)) {
    outputs.push_back(impl_->outbox.take_finished(id));
  }
  return outputs;
}

void Engine::allow_tokens(RequestId id, std::vector<std::uint32_t> mask) {
  impl_->loop.allow_tokens(id, std::move(mask));
}

void Engine::abort(RequestId id) { impl_->loop.abort(id); }

std::vector<Output> Engine::poll(std::chrono::milliseconds timeout) {
  return impl_->outbox.take(timeout);
}

int Engine::output_fd() const { return impl_->outbox.fd(); }

EngineStats Engine::stats() const { return impl_->loop.stats(); }

std::optional<std::string> Engine::failure() const { return impl_->loop.failure(); }

void Engine::reset_prefix_cache() { impl_->loop.reset_prefix_cache(); }

void Engine::stop() { impl_->loop.stop(); }

}  // namespace graft
