#include "engine/local_engine.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "engine/admission.h"
#include "engine/options.h"
#include "engine/speculative_config.h"
#include "engine/step_loop.h"
#include "lora/fit_scales.h"
#include "lora/load_adapter.h"
#include "lora/scales_file.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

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

class LocalEngine final : public EngineCore {
 public:
  LocalEngine(const EngineOptions& options, const ProcessLimits& limits, Outbox& outbox,
              const LoadSettings& settings, Followers* followers)
      : options_(options),
        pool_(options.num_threads.value_or(limits.num_compute_threads())),
        loaded_(options, pool_, limits.memory_available_bytes, settings),
        info_{.num_threads = pool_.num_threads(),
              .block_size = kBlockSize,
              .notes = {limits.describe()}} {
    loaded_.describe(info_);
    MemoryFacts facts = gather_facts(options, limits, loaded_);
    if (followers != nullptr) followers->agree(info_, facts);
    const MemoryPlan plan = plan_memory(options, facts);
    if (followers != nullptr) followers->make_cache(plan.cache);
    describe(plan, facts);
    const SpeculativeConfig speculation = read_speculative_config(options.speculative_config);
    std::ranges::copy(speculation.warnings, std::back_inserter(info_.warnings));

    Backend& backend = loaded_.backend();
    loop_.emplace(
        Runner(loaded_.model(), backend, KvCache(loaded_.cache_plan(), backend, plan.cache),
               logprobs_mode_of(options), followers),
        FeatureSupply(loaded_.model().vision(), backend, options.enable_prefix_caching, followers),
        SchedulerLimits{plan.cache, plan.max_num_seqs, options.max_num_batched_tokens,
                        options.max_loras, options.enable_prefix_caching, speculation.lookup},
        outbox);
  }

  [[nodiscard]] const EngineInfo& info() const override { return info_; }

  std::shared_ptr<const Adapter> load_adapter(const fs::path& folder,
                                              const ChannelScales* scales) override {
    return graft::load_adapter(folder, loaded_.modules(), options_.max_lora_rank, scales,
                               options_.expert_lora_layout);
  }

  std::shared_ptr<const Adapter> write_moved_adapter(const fs::path& folder,
                                                     const ChannelScales& scales,
                                                     const fs::path& out,
                                                     const std::string& base_model_name) override {
    return graft::write_moved_adapter(folder, loaded_.modules(), scales, out, base_model_name,
                                      options_.expert_lora_layout);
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

  void submit(std::vector<Request> requests, RequestId id) override {
    std::vector<std::unique_ptr<Sequence>> sequences;
    sequences.reserve(requests.size());
    for (Request& request : requests) {
      sequences.push_back(make_sequence(std::move(request), id++, options_, info_, loaded_));
    }
    loop_->submit(std::move(sequences));
  }

  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask) override {
    loop_->allow_tokens(id, std::move(mask));
  }
  void abort(RequestId id) override { loop_->abort(id); }
  void reset_prefix_cache() override { loop_->reset_prefix_cache(); }
  void stop() override { loop_->stop(); }

  [[nodiscard]] EngineStats stats() const override { return loop_->stats(); }
  [[nodiscard]] std::optional<std::string> failure() const override { return loop_->failure(); }

 private:
  void describe(const MemoryPlan& plan, const MemoryFacts& facts) {
    info_.max_model_len = plan.max_model_len;
    info_.kv_cache_bytes = plan.cache_bytes;
    for (const CacheSize::Group& group : plan.cache.groups) info_.num_blocks += group.num_blocks;
    if (plan.cache.num_slots > 0) {
      info_.notes.push_back(fmt::format(
          "The cache has room for {} recurrent states of {}, so up to {} sequences run at once.",
          plan.cache.num_slots, format_bytes(facts.cache.slot_bytes), plan.max_num_seqs));
    }
    if (plan.warning) info_.warnings.push_back(*plan.warning);
  }

  EngineOptions options_;
  ThreadPool pool_;
  LoadedModel loaded_;
  EngineInfo info_;
  std::optional<StepLoop> loop_;
};

}  // namespace

MemoryFacts gather_facts(const EngineOptions& options, const ProcessLimits& limits,
                         const LoadedModel& loaded) {
  return {limits.memory_available_bytes,
          loaded.modules().size_bytes(),
          estimate_step_bytes(options, loaded),
          loaded.cache_plan().costs(loaded.backend()),
          loaded.model().max_positions(),
          std::max(options.max_num_batched_tokens, whole_image_tokens(loaded.model()))};
}

std::unique_ptr<EngineCore> make_local_engine(const EngineOptions& options,
                                              const ProcessLimits& limits, Outbox& outbox,
                                              const LoadSettings& settings, Followers* followers) {
  return std::make_unique<LocalEngine>(options, limits, outbox, settings, followers);
}

}  // namespace graft
