#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "engine/loading/adapter_loading.h"
#include "engine/local_engine.h"
#include "engine/options.h"
#include "engine/pooling/heads.h"
#include "ranks/program/commands.h"
#include "ranks/program/roles.h"

namespace graft {
namespace {

using Kind = Peers::Kind;
using Held = std::vector<std::shared_ptr<const LoraAdapter>>;

// Loads and drops adapters on a thread of its own, while steps go on.
class AdapterKeeper {
 public:
  AdapterKeeper(const Peers& peers, const ModuleTable& modules, const EngineOptions& options) {
    std::thread([&, this] {
      while (true) execute(peers, modules, options);
    }).detach();
  }

  // Rank 0 may drop an adapter while this rank is still in a step, so `held` keeps it alive.
  const LoraAdapter* find(AdapterId id, Held& held) const {
    if (id == 0) return nullptr;
    const std::lock_guard lock(mutex_);
    const LoraAdapter& adapter = *held.emplace_back(adapters_.at(id / 2 * 2));
    return id % 2 == 0 ? &adapter : adapter.dormant();
  }

 private:
  void execute(const Peers& peers, const ModuleTable& modules, const EngineOptions& options) {
    Unpacker message(peers.receive(0, Kind::kAdapter));
    const auto id = message.next<AdapterId>();
    const auto source = message.next<std::optional<AdapterSource>>();
    if (!source) {
      const std::lock_guard lock(mutex_);
      adapters_.erase(id);
      return;
    }
    AdapterReport report{peers.name()};
    report.thrown = attempt([&] {
      auto adapter = source->mix.empty()
                         ? load_adapter_for(options, modules, source->folder,
                                            source->scales ? &*source->scales : nullptr)
                         : load_mix_for(options, modules, source->mix);
      report.digest = adapter->info().digest;
      const std::lock_guard lock(mutex_);
      adapters_[id] = std::move(adapter);
    });
    peers.send(0, Kind::kReport, pack(report));
  }

  mutable std::mutex mutex_;
  std::map<AdapterId, std::shared_ptr<const LoraAdapter>> adapters_;
};

// Executes rank 0's commands. It sends no results back, since rank 0 ends up with the same tensors.
class Follower {
 public:
  Follower(const LoadedModel& loaded, const CacheSize& size, const AdapterKeeper& adapters)
      : model_(loaded.model()),
        backend_(loaded.backend()),
        cache_(loaded.cache_plan(), backend_, size),
        heads_(model_, loaded.modules()),
        adapters_(adapters) {}

  void execute(Unpacker& message) {
    const auto command = message.next<Command>();
    if (command == Command::kLogits) return compute_logits(message);
    if (command == Command::kRunHead) return run_head(message);
    step_memory_.reset();
    if (command == Command::kCopyBlocks)
      return cache_.copy_blocks(message.next<std::vector<BlockCopy>>());
    if (command == Command::kReleaseCache) {
      cache_.release();
      return backend_.trim_memory();
    }
    if (command == Command::kAllocateCache) return cache_.allocate();
    if (command == Command::kForward) return forward(message.next<SentStep>());
    if (command == Command::kBeginImage) return begin_image(message.next<SentImage>());
    encoder_.value().run_stage(backend_);
    if (!encoder_->is_done()) return;
    encoder_.reset();
    held_for_image_.clear();
  }

 private:
  Rows rows_from(const SentRows& sent, Held& held) const {
    Rows rows{&backend_};
    for (const auto& [count, adapter] : sent) rows.append(count, adapters_.find(adapter, held));
    return rows;
  }

  void forward(SentStep sent) {
    step_memory_.emplace(backend_.arena());
    Held held;
    Step step{.rows = rows_from(sent.rows, held),
              .tokens = std::move(sent.tokens),
              .positions = std::move(sent.positions),
              .states = std::move(sent.states),
              .cache = &cache_,
              .image_rows = std::move(sent.image_rows),
              .output_indexes = std::move(sent.output_indexes),
              .output_rows = rows_from(sent.output_rows, held),
              .inputs = std::move(sent.inputs),
              .token_types = std::move(sent.token_types),
              .taps = {std::move(sent.tap_depths)}};
    for (const std::vector<SentSpan>& group : sent.sequences) {
      std::vector<SequenceSpan>& spans = step.sequences.emplace_back();
      for (const SentSpan& span : group) {
        spans.push_back(
            {span.first_row, span.num_tokens, span.first_index, span.block_table, span.images});
      }
    }
    if (const int count = static_cast<int>(step.image_rows.size()); count > 0) {
      step.image_features =
          backend_.allocate(count, static_cast<int>(sent.image_features.size() / count));
      backend_.write(sent.image_features, step.image_features);
    }
    hidden_ = model_.forward(step);
  }

  void compute_logits(Unpacker& message) {
    const Arena::Scope memory(backend_.arena());
    Held held;
    const Rows rows = rows_from(message.next<SentRows>(), held);
    const int first_row = message.next<int>();
    static_cast<void>(model_.logits(rows, hidden_.slice(first_row, first_row + rows.count())));
  }

  void run_head(Unpacker& message) {
    const Arena::Scope memory(backend_.arena());
    Held held;
    const LoraAdapter* adapter = adapters_.find(message.next<AdapterId>(), held);
    const auto task = message.next<Task>();
    const auto states = message.next<std::vector<float>>();
    const int num_rows = message.next<int>();
    const Tensor x = backend_.allocate(num_rows, static_cast<int>(states.size() / num_rows));
    backend_.write(states, x);
    heads_(backend_, adapter, task, x);
  }

  void begin_image(const SentImage& sent) {
    Tiling tiling{.values = sent.values};
    for (const auto& [size, rgb] : sent.tiles) tiling.tiles.emplace_back(size).rgb = rgb;
    held_for_image_.clear();
    encoder_.emplace(*model_.vision(),
                     std::make_shared<const TiledImage>(std::move(tiling), Digest()),
                     adapters_.find(sent.adapter, held_for_image_));
  }

  const Model& model_;
  Backend& backend_;
  KvCache cache_;
  Heads heads_;
  const AdapterKeeper& adapters_;
  std::optional<Arena::Scope> step_memory_;  // holds hidden_
  Tensor hidden_;
  std::optional<ImageEncoder> encoder_;
  Held held_for_image_;
};

}  // namespace

void follow(Peers& peers, const ProcessLimits& limits) {
  Unpacker start(peers.receive(0, Kind::kStep));
  const auto options = start.next<EngineOptions>();
  Collective collective(peers);
  const LoadSettings settings = settings_for_a_share(collective, start.next<Digest>());
  ThreadPool pool(num_threads_of(options, limits));
  std::optional<LoadedModel> loaded;
  LoadReport report{peers.name()};
  report.thrown = attempt([&] {
    loaded.emplace(options, pool, limits.memory_available_bytes, settings);
    report.fingerprint = loaded->modules().fingerprint();
    report.instruction_set = loaded->backend().name();
    report.facts = gather_facts(options, limits, *loaded);
    report.num_local_ranks = peers.seat().count;
    if (const auto& gpu = loaded->gpu()) report.num_gpus = gpu->num_gpus;
  });
  peers.send(0, Kind::kReport, pack(report));
  if (report.num_gpus > 0) collective.connect_gpus(true);

  // Rank 0 sends the cache size only if every rank has loaded.
  const auto cache_size = Unpacker(peers.receive(0, Kind::kStep)).next<CacheSize>();
  AdapterKeeper adapters(peers, loaded.value().modules(), options);
  Follower follower(*loaded, cache_size, adapters);
  while (true) {
    Unpacker message(peers.receive(0, Kind::kStep));
    follower.execute(message);
    loaded->backend().submit();
  }
}

}  // namespace graft
