#include "graft/engine.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <numeric>
#include <span>
#include <tuple>
#include <utility>

#include "engine/local_engine.h"
#include "engine/options.h"
#include "ranks/remote_engine.h"
#include "replicas/start.h"

namespace graft {
namespace {

constexpr const char* kForked =
    "This engine was made before a fork, and its threads stayed in the parent process. Make it in "
    "the process that uses it, or start workers with multiprocessing's spawn.";

}  // namespace

class Engine::Impl {
 public:
  explicit Impl(const EngineOptions& options) {
    check_options(options);
    const DeviceLog log =
        start_on_best_device(options, [this](const EngineOptions& settled) { start(settled); });
    log.add_to(info);
  }

  std::vector<RequestId> take_ids(std::span<const Request> requests) {
    std::size_t count = 0;
    for (const Request& request : requests) {
      if (request.num_choices < 1) throw RequestError("num_choices must be at least 1.");
      count += request.num_choices;
    }
    std::vector<RequestId> ids(count);
    std::iota(ids.begin(), ids.end(), next_id_.fetch_add(count));
    return ids;
  }

  // A child of fork() has none of the engine's threads, and its locks may stay locked forever.
  [[nodiscard]] bool is_forked() const { return getpid() != process_; }
  void require_own_process() const {
    if (is_forked()) throw EngineStoppedError(kForked);
  }

  [[nodiscard]] EngineCore& core() const {
    require_own_process();
    return *core_;
  }

  Outbox outbox;
  EngineInfo info;

 private:
  void start(const EngineOptions& options) {
    StartedReplicas replicas;
    if (options.data_parallel_size > 1) {
      replicas = start_replicas(options, probe_process_limits().num_compute_threads(),
                                make_remote_engine, outbox);
    }
    if (replicas.engine) {
      core_ = std::move(replicas.engine);
    } else if (options.tensor_parallel_size > 1) {
      core_ = make_remote_engine(options, Digest::random(), std::nullopt, outbox);
    } else {
      core_ = make_local_engine(options, probe_process_limits(), outbox);
    }
    info = core_->info();
    std::ranges::move(replicas.notes, std::back_inserter(info.notes));
    std::ranges::move(replicas.warnings, std::back_inserter(info.warnings));
  }

  std::unique_ptr<EngineCore> core_;
  pid_t process_ = getpid();
  std::atomic<RequestId> next_id_ = 1;
};

Engine::Engine(const EngineOptions& options) : impl_(std::make_unique<Impl>(options)) {}

Engine::~Engine() {
  // In a forked child, leak impl_: its destructor would join threads that do not exist there.
  if (impl_ && impl_->is_forked()) std::ignore = impl_.release();
}

const EngineInfo& Engine::info() const { return impl_->info; }

std::shared_ptr<const Adapter> Engine::load_adapter(const std::filesystem::path& folder,
                                                    const ChannelScales* scales) const {
  return impl_->core().load_adapter(folder, scales);
}

std::shared_ptr<const Adapter> Engine::load_mix(const std::vector<MixMember>& members) const {
  return impl_->core().load_mix(members);
}

std::shared_ptr<const Adapter> Engine::write_moved_adapter(
    const std::filesystem::path& folder, const ChannelScales& scales,
    const std::filesystem::path& out, const std::string& base_model_name) const {
  return impl_->core().write_moved_adapter(folder, scales, out, base_model_name);
}

ChannelScales Engine::fit_channel_scales(const std::filesystem::path& original) const {
  return impl_->core().fit_channel_scales(original);
}

std::vector<OriginalPart> Engine::original_parts() const { return impl_->core().original_parts(); }

ChannelScales Engine::load_channel_scales(const std::filesystem::path& file) const {
  return impl_->core().load_channel_scales(file);
}

std::shared_ptr<const Image> Engine::prepare_image(const Pixels& pixels,
                                                   const std::string& mm_processor_kwargs) const {
  return impl_->core().prepare_image(pixels, mm_processor_kwargs);
}

std::vector<RequestId> Engine::submit(std::vector<Request> requests) {
  std::vector<RequestId> ids = impl_->take_ids(requests);
  impl_->core().submit(std::move(requests), ids);
  return ids;
}

std::vector<Output> Engine::generate(std::vector<Request> requests) {
  if (std::ranges::any_of(requests, &Request::is_constrained)) {
    throw RequestError("is_constrained needs a mask for each token. Use submit() and poll().");
  }
  const std::vector<RequestId> ids = impl_->take_ids(requests);
  impl_->require_own_process();
  impl_->outbox.reserve(ids);
  try {
    impl_->core().submit(std::move(requests), ids);
  } catch (...) {
    impl_->outbox.cancel(ids);
    throw;
  }
  std::vector<Output> outputs;
  outputs.reserve(ids.size());
  for (const RequestId id : ids) outputs.push_back(impl_->outbox.take_finished(id));
  return outputs;
}

void Engine::allow_tokens(RequestId id, std::vector<std::uint32_t> mask) {
  impl_->core().allow_tokens(id, std::move(mask));
}

void Engine::abort(RequestId id) { impl_->core().abort(id); }

std::vector<Output> Engine::poll(std::chrono::milliseconds timeout) {
  impl_->require_own_process();
  return impl_->outbox.take(timeout);
}

int Engine::output_fd() const { return impl_->outbox.fd(); }

EngineStats Engine::stats() const { return impl_->core().stats(); }

std::optional<std::string> Engine::failure() const {
  return impl_->is_forked() ? kForked : impl_->core().failure();
}

void Engine::reset_prefix_cache() { impl_->core().reset_prefix_cache(); }

void Engine::pause() { impl_->core().set_activity(Activity::kPaused); }

void Engine::sleep() { impl_->core().set_activity(Activity::kAsleep); }

void Engine::resume() { impl_->core().set_activity(Activity::kRunning); }

void Engine::stop() {
  if (!impl_->is_forked()) impl_->core().stop();
}

}  // namespace graft
