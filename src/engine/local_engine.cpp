#include "engine/local_engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/text.h"
#include "engine/loading/adapter_loading.h"
#include "engine/loading/largest_step.h"
#include "engine/options.h"
#include "engine/pooling/input_stepper.h"
#include "engine/scheduling/admission.h"
#include "engine/speculation/speculation.h"
#include "engine/step_loop.h"
#include "engine/stepper.h"
#include "lora/load_adapter.h"
#include "lora/load_mix.h"
#include "lora/rebase/fit_scales.h"
#include "lora/rebase/scales_file.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

MemoryPlan plan_for(const EngineOptions& options, const LoadedModel& loaded,
                    const MemoryFacts& facts) {
  if (!loaded.gpu()) return plan_memory(options, facts);
  try {
    return plan_gpu_memory(options, facts);
  } catch (const OptionError& error) {
    if (loaded.model().vision() == nullptr || !is_gpu_refusal(error)) throw;
    throw gpu_refusal(
        fmt::format("{} A step includes the largest image: --mm-processor-kwargs or "
                    "--language-model-only can shrink it.",
                    error.what()));
  }
}

class LocalEngine final : public EngineCore {
 public:
  LocalEngine(const EngineOptions& options, const ProcessLimits& limits, Outbox& outbox,
              const LoadSettings& settings, Followers* followers)
      : options_(options),
        pool_(num_threads_of(options, limits)),
        loaded_(options, pool_, limits.memory_available_bytes, settings),
        info_{.num_threads = pool_.num_threads(),
              .block_size = kBlockSize,
              .notes = {limits.describe()},
              .max_num_batched_tokens = step_tokens_of(options, loaded_.backend())},
        speculation_(options_, loaded_, followers != nullptr, info_) {
    loaded_.describe(info_);
    MemoryFacts facts = gather_facts(options, limits, loaded_);
    if (followers != nullptr) followers->agree(info_, facts);
    speculation_.load(facts, pool_);
    const MemoryPlan plan = speculation_.plan(
        facts, [&](const MemoryFacts& all) { return plan_for(options, loaded_, all); });
    if (followers != nullptr) followers->make_cache(plan.cache);
    describe(plan, facts);
    least_free_bytes_ = plan.reserve_bytes / 4;

    Backend& backend = loaded_.backend();
    // The reference backend reads weights directly from the mapped files, which must not change.
    const auto check_weights = [this, reads_files = wants_reference_backend(options) &&
                                                    !backend.traits().is_asynchronous] {
      if (reads_files) loaded_.modules().require_unchanged();
    };
    if (loaded_.model().is_bidirectional()) {
      const InputLimits limits_of_step{plan.max_num_seqs, info_.max_num_batched_tokens,
                                       options.max_loras};
      loop_.emplace(std::make_unique<InputStepper>(loaded_.model(), loaded_.modules(), backend,
                                                   limits_of_step, followers, check_weights),
                    outbox);
      return;
    }
    auto stepper = std::make_unique<Stepper>(
        Runner(loaded_.model(), loaded_.modules(), backend,
               KvCache(loaded_.cache_plan(), backend, plan.cache), logprobs_mode_of(options),
               followers, check_weights),
        FeatureSupply(loaded_.model().vision(), backend, options.enable_prefix_caching, followers),
        SchedulerLimits{plan.cache, plan.max_num_seqs, info_.max_num_batched_tokens,
                        options.max_loras, options.enable_prefix_caching,
                        options.long_prefill_token_threshold},
        speculation_.make_drafter());
    loop_.emplace(std::move(stepper), outbox);
  }

  [[nodiscard]] const EngineInfo& info() const override { return info_; }

  std::shared_ptr<const Adapter> load_adapter(const fs::path& folder,
                                              const ChannelScales* scales) override {
    return admit(folder, [&] {
      return graft::load_adapter(folder, loaded_.modules(), options_.max_lora_rank, scales,
                                 options_.expert_lora_layout);
    });
  }

  std::shared_ptr<const Adapter> load_mix(const std::vector<MixMember>& members) override {
    return admit(kMixSubject, [&] {
      return graft::load_mix(members, loaded_.modules(), options_.max_lora_rank,
                             options_.expert_lora_layout);
    });
  }

  std::shared_ptr<const Adapter> write_moved_adapter(const fs::path& folder,
                                                     const ChannelScales& scales,
                                                     const fs::path& out,
                                                     const std::string& base_model_name) override {
    return admit(folder, [&] {
      return graft::write_moved_adapter(folder, loaded_.modules(), scales, out, base_model_name,
                                        options_.expert_lora_layout);
    });
  }

  ChannelScales fit_channel_scales(const fs::path& original) override {
    return graft::fit_channel_scales(original, loaded_.modules());
  }

  std::vector<OriginalPart> original_parts() override {
    return graft::original_parts(loaded_.modules());
  }

  ChannelScales load_channel_scales(const fs::path& file) override {
    return graft::load_channel_scales(file, loaded_.modules());
  }

  std::shared_ptr<const Image> prepare_image(const Pixels& pixels,
                                             const std::string& mm_processor_kwargs) override {
    return require_vision(loaded_.model(), options_).prepare(pixels, mm_processor_kwargs);
  }

  void submit(std::vector<Request> requests, std::span<const RequestId> ids) override {
    if (const auto message = gpu_failure()) throw EngineStoppedError(*message);
    loop_->submit(make_sequences(std::move(requests), ids, options_, info_, loaded_));
  }

  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask) override {
    loop_->allow_tokens(id, std::move(mask));
  }
  void abort(RequestId id) override { loop_->abort(id); }
  void reset_prefix_cache() override { loop_->reset_prefix_cache(); }
  void set_activity(Activity activity) override { loop_->set_activity(activity); }
  void stop() override { loop_->stop(); }

  [[nodiscard]] EngineStats stats() const override { return loop_->stats(); }
  [[nodiscard]] std::optional<std::string> failure() const override {
    const auto message = loop_->failure();
    return message ? message : gpu_failure();
  }

 private:
  // Loads an adapter, and records a GPU failure for failure() to report. An idle step loop would
  // not notice the failure until the next request.
  std::shared_ptr<const Adapter> admit(const fs::path& folder, const AdapterLoad& load) {
    try {
      return load_with_gpu_errors(folder, [&] { return leaving_reserve(load()); });
    } catch (const EngineStoppedError& error) {
      const std::lock_guard lock(mutex_);
      gpu_failure_ = error.what();
      throw;
    }
  }

  // Adapters may outgrow their pool, but not into the memory that steps still need.
  [[nodiscard]] std::shared_ptr<const LoraAdapter> leaving_reserve(
      std::shared_ptr<const LoraAdapter> adapter) const {
    const auto memory = loaded_.backend().memory();
    if (!memory || memory->free_bytes >= least_free_bytes_) return adapter;
    throw cuda::OutOfDeviceMemory(fmt::format(
        "its {} would leave {} free, and steps need {}", format_bytes(adapter->info().size_bytes),
        format_bytes(memory->free_bytes), format_bytes(least_free_bytes_)));
  }

  [[nodiscard]] std::optional<std::string> gpu_failure() const {
    const std::lock_guard lock(mutex_);
    return gpu_failure_;
  }

  void describe(const MemoryPlan& plan, const MemoryFacts& facts) {
    info_.max_model_len = plan.max_model_len;
    info_.kv_cache_bytes = plan.cache_bytes;
    for (const CacheSize::Group& group : plan.cache.groups) info_.num_blocks += group.num_blocks;
    if (plan.cache.num_slots > 0) {
      info_.notes.push_back(fmt::format(
          "The cache has room for {} recurrent states of {}, so up to {} sequences run at once.",
          plan.cache.num_slots, format_bytes(facts.cache.slot_bytes), plan.max_num_seqs));
    }
    if (const auto& gpu = loaded_.gpu()) {
      info_.lora_memory_bytes = plan.adapter_bytes;
      info_.notes.push_back(fmt::format(
          "GPU memory: graft may take {} of {}. The weights take {}, a step of {} tokens {}, and "
          "the "
          "KV cache {} in {} blocks. {} is kept for adapters, and {} in reserve.",
          format_bytes(facts.available_bytes), format_bytes(gpu->memory.total_bytes),
          format_bytes(facts.weight_bytes), info_.max_num_batched_tokens,
          format_bytes(facts.step_bytes), format_bytes(plan.cache_bytes), info_.num_blocks,
          format_bytes(plan.adapter_bytes), format_bytes(plan.reserve_bytes)));
    }
    if (plan.warning) info_.warnings.push_back(*plan.warning);
  }

  EngineOptions options_;
  ThreadPool pool_;
  LoadedModel loaded_;
  EngineInfo info_;
  Speculation speculation_;
  std::size_t least_free_bytes_ = 0;
  mutable std::mutex mutex_;  // guards gpu_failure_
  std::optional<std::string> gpu_failure_;
  std::optional<StepLoop> loop_;
};

}  // namespace

MemoryFacts gather_facts(const EngineOptions& options, const ProcessLimits& limits,
                         const LoadedModel& loaded) {
  const auto& gpu = loaded.gpu();
  return {gpu ? gpu->budget_bytes : limits.memory_available_bytes,
          loaded.modules().size_bytes(),
          reserve_largest_step(options, loaded),
          loaded.cache_plan().costs(loaded.backend()),
          loaded.max_length(),
          max_chunk_tokens(options, loaded)};
}

std::unique_ptr<EngineCore> make_local_engine(const EngineOptions& options,
                                              const ProcessLimits& limits, Outbox& outbox,
                                              const LoadSettings& settings,
                                              Followers* followers) try {
  return std::make_unique<LocalEngine>(options, limits, outbox, settings, followers);
} catch (...) {
  rethrow_with_gpu_refusals();
}

}  // namespace graft
