#include "replicas/replica_set.h"

#include <fmt/format.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <type_traits>
#include <utility>

#include "replicas/copies.h"
#include "replicas/forwarder.h"
#include "replicas/totals.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

class ReplicaSet final : public EngineCore {
 public:
  ReplicaSet(Replicas replicas, const EngineOptions& options, const Digest& identity,
             Outbox& outbox)
      : replicas_(std::move(replicas)),
        identity_(identity),
        info_(total_info(replicas_)),
        forwarder_(replicas_, options, outbox) {}

  [[nodiscard]] const EngineInfo& info() const override { return info_; }

  std::shared_ptr<const Adapter> load_adapter(const fs::path& folder,
                                              const ChannelScales* scales) override {
    return load(folder, [&](RemoteCore& core) { return core.load_adapter(folder, scales); });
  }

  std::shared_ptr<const Adapter> load_mix(const std::vector<MixMember>& members) override {
    return load("a folder of the mix", [&](RemoteCore& core) { return core.load_mix(members); });
  }

  std::shared_ptr<const Adapter> write_moved_adapter(const fs::path& folder,
                                                     const ChannelScales& scales,
                                                     const fs::path& out,
                                                     const std::string& base_model_name) override {
    auto adapter = load_adapter(folder, &scales);
    on_any([&](RemoteCore& core) {
      return core.write_moved_adapter(folder, scales, out, base_model_name);
    });
    return adapter;
  }

  ChannelScales fit_channel_scales(const fs::path& original) override {
    return on_any([&](RemoteCore& core) { return core.fit_channel_scales(original); });
  }

  std::vector<OriginalPart> original_parts() override {
    return on_any([](RemoteCore& core) { return core.original_parts(); });
  }

  ChannelScales load_channel_scales(const fs::path& file) override {
    return on_any([&](RemoteCore& core) { return core.load_channel_scales(file); });
  }

  std::shared_ptr<const Image> prepare_image(const Pixels& pixels,
                                             const std::string& mm_processor_kwargs) override {
    return std::make_shared<const Copies<Image>>(
        on_each([&](RemoteCore& core) { return core.prepare_image(pixels, mm_processor_kwargs); }),
        identity_, identity_.with_bytes(std::as_bytes(pixels.rgb)));
  }

  void submit(std::vector<Request> requests, std::span<const RequestId> ids) override {
    for (const Request& request : requests) require_own_copies(request, identity_);
    forwarder_.submit(std::move(requests), ids);
  }

  void allow_tokens(RequestId id, TokenMask mask) override {
    forwarder_.allow_tokens(id, std::move(mask));
  }
  void abort(RequestId id) override { forwarder_.abort(id); }

  void reset_prefix_cache() override {
    forwarder_.forget_prefixes();
    for (const Replica& replica : replicas_) replica.core->reset_prefix_cache();
  }

  void set_activity(Activity activity) override {
    const auto set_all = [this](Activity to) {
      on_each([to](RemoteCore& core) {
        core.set_activity(to);
        return true;
      });
    };
    const std::lock_guard one_at_a_time(activity_mutex_);
    try {
      set_all(activity);
    } catch (const OptionError&) {  // one cannot wake up, so all sleep on
      set_all(Activity::kAsleep);
      throw;
    }
    if (activity == Activity::kAsleep) forwarder_.forget_prefixes();
  }

  void stop() override { forwarder_.stop(); }

  [[nodiscard]] EngineStats stats() const override {
    EngineStats total;
    for (int replica = 0; replica < std::ssize(replicas_); ++replica) {
      add_stats(total, replicas_[replica].core->stats(), forwarder_.is_up(replica));
    }
    forwarder_.describe(total);
    return total;
  }

  [[nodiscard]] std::optional<std::string> failure() const override { return forwarder_.failure(); }

 private:
  // Returns nothing if the replica is lost, before or during the call.
  template <class Call, class Result = std::invoke_result_t<Call, RemoteCore&>>
  std::optional<Result> try_on(int replica, const Call& call) {
    if (!forwarder_.is_up(replica)) return std::nullopt;
    RemoteCore& core = *replicas_[replica].core;
    try {
      return call(core);
    } catch (const EngineStoppedError&) {
      if (!core.failure()) throw;
      forwarder_.note_failure(replica);
      return std::nullopt;
    }
  }

  template <class Call, class Result = std::invoke_result_t<Call, RemoteCore&>>
  Result on_any(const Call& call) {
    for (int replica = 0; replica < std::ssize(replicas_); ++replica) {
      if (auto result = try_on(replica, call)) return std::move(*result);
    }
    throw EngineStoppedError(failure().value());
  }

  // Calls all at once, and throws what the first of them threw. A lost one gives Result().
  template <class Call, class Result = std::invoke_result_t<Call, RemoteCore&>>
  std::vector<Result> on_each(const Call& call) {
    std::vector<std::future<std::optional<Result>>> calls(replicas_.size());
    for (int replica = 0; replica < std::ssize(replicas_); ++replica) {
      calls[replica] =
          std::async(std::launch::async, [&, replica] { return try_on(replica, call); });
    }
    std::vector<Result> results;
    bool has_succeeded = false;
    for (auto& pending : calls) {
      try {
        const std::optional<Result> result = pending.get();
        has_succeeded = has_succeeded || result;
        results.push_back(result.value_or(Result()));
      } catch (const AdapterError& error) {
        if (!has_succeeded) throw;
        throw AdapterError(error.fault(), error.subject(),
                           fmt::format("Replica {}: {}", results.size(), error.what()));
      }
    }
    if (!has_succeeded) throw EngineStoppedError(failure().value());
    return results;
  }

  // If it fails anywhere, the copies that were made are dropped.
  template <class Call>
  std::shared_ptr<const Adapter> load(const std::string& subject, const Call& call) {
    std::vector<std::shared_ptr<const Adapter>> copies = on_each(call);
    std::optional<std::string> digest;
    for (std::size_t replica = 0; replica < copies.size(); ++replica) {
      if (!copies[replica]) continue;
      if (!digest) digest = copies[replica]->info().digest;
      if (copies[replica]->info().digest == digest) continue;
      throw AdapterError(fmt::format(
          "Replica {}: {} holds another adapter than on the replicas before it. Copy it there "
          "again, and let nothing write to it while it loads.",
          replica, subject));
    }
    return std::make_shared<const Copies<Adapter>>(std::move(copies), identity_,
                                                   identity_.with_text(digest.value()));
  }

  Replicas replicas_;
  Digest identity_;
  EngineInfo info_;
  std::mutex activity_mutex_;
  Forwarder forwarder_;
};

}  // namespace

std::unique_ptr<EngineCore> make_replica_set(Replicas replicas, const EngineOptions& options,
                                             const Digest& identity, Outbox& outbox) {
  return std::make_unique<ReplicaSet>(std::move(replicas), options, identity, outbox);
}

}  // namespace graft
