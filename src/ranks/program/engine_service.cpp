#include <functional>
#include <map>
#include <mutex>
#include <thread>
#include <utility>

#include "engine/local_engine.h"
#include "ranks/calls.h"
#include "ranks/program/front_end_link.h"
#include "ranks/program/leader.h"
#include "ranks/program/roles.h"

namespace graft {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// Answers the front end's calls, and sends it the engine's outputs.
class EngineService {
 public:
  EngineService(Channel& channel, const Collective& collective, Leader& leader, EngineCore& engine,
                Outbox& outbox)
      : channel_(channel),
        collective_(collective),
        leader_(leader),
        engine_(engine),
        outbox_(outbox) {}

  void send_answer(CallId id, const std::function<std::string()>& work) {
    std::string result;
    const auto thrown = attempt([&] { result = work(); });
    const std::lock_guard lock(order_mutex_);
    channel_.send(pack(status({}), std::optional(id), thrown, result));
  }

  [[noreturn]] void send_outputs() {
    while (true) {
      std::vector<Output> outputs = outbox_.take(100ms);
      const std::lock_guard lock(order_mutex_);
      channel_.send(pack(status(std::move(outputs)), std::optional<CallId>()));
    }
  }

  void take(std::string bytes) {
    auto message = std::make_shared<Unpacker>(std::move(bytes));
    const auto method = message->next<Method>();
    const auto id = message->next<CallId>();
    if (method >= Method::kSubmit) return do_quickly(method, id, *message);
    std::thread([=, this] {
      send_answer(id, [&] { return do_slowly(method, id, *message); });
    }).detach();
  }

 private:
  [[nodiscard]] Status status(std::vector<Output> outputs) const {
    Status now{engine_.stats(), engine_.failure(), std::move(outputs)};
    now.stats.num_gathers = collective_.num_gathers();
    now.stats.num_gathered_bytes = collective_.num_gathered_bytes();
    return now;
  }

  void do_quickly(Method method, CallId id, Unpacker& arguments) {
    if (method == Method::kSubmit) {
      // The answer goes out before any of the requests' outputs can.
      const std::lock_guard lock(order_mutex_);
      send_answer(id, [&] {
        std::vector<Request> requests = resolve(arguments.next<std::vector<SentRequest>>());
        engine_.submit(std::move(requests), arguments.next<std::vector<RequestId>>());
        return std::string();
      });
    } else if (method == Method::kAllowTokens) {
      const auto request = arguments.next<RequestId>();
      engine_.allow_tokens(request, arguments.next<std::vector<std::uint32_t>>());
    } else if (method == Method::kAbort) {
      engine_.abort(arguments.next<RequestId>());
    } else if (method == Method::kResetPrefixCache) {
      engine_.reset_prefix_cache();
    } else {
      const auto handle = arguments.next<Handle>();
      const std::lock_guard lock(handles_mutex_);
      adapters_.erase(handle);
      images_.erase(handle);
    }
  }

  std::string do_slowly(Method method, CallId id, Unpacker& arguments) {
    if (method == Method::kOriginalParts) return pack(engine_.original_parts());
    if (method == Method::kPrepareImage) {
      const int width = arguments.next<int>();
      const int height = arguments.next<int>();
      const auto rgb = arguments.next<std::vector<std::uint8_t>>();
      return keep(images_, id,
                  engine_.prepare_image({width, height, rgb}, arguments.next<std::string>()));
    }
    if (method == Method::kSetActivity) {
      const auto activity = arguments.next<Activity>();
      engine_.set_activity(activity);
      return pack(activity);
    }
    if (method == Method::kLoadMix) {
      const auto members = arguments.next<std::vector<MixMember>>();
      auto own = engine_.load_mix(members);
      return keep(adapters_, id, leader_.share(std::move(own), {.mix = members}));
    }
    const auto path = arguments.next<fs::path>();
    if (method == Method::kFitChannelScales) return pack(engine_.fit_channel_scales(path));
    if (method == Method::kLoadChannelScales) return pack(engine_.load_channel_scales(path));
    if (method == Method::kLoadAdapter) {
      const auto scales = arguments.next<std::optional<ChannelScales>>();
      auto own = engine_.load_adapter(path, scales ? &*scales : nullptr);
      return keep(adapters_, id, leader_.share(std::move(own), {path, scales}));
    }
    const auto scales = arguments.next<ChannelScales>();
    const auto out = arguments.next<fs::path>();
    auto own = engine_.write_moved_adapter(path, scales, out, arguments.next<std::string>());
    return keep(adapters_, id, leader_.share(std::move(own), {path, scales}));
  }

  // Stores `object` under `handle`, and returns its serialized info().
  template <class Object>
  std::string keep(std::map<Handle, Object>& kept, Handle handle, Object object) {
    const std::lock_guard lock(handles_mutex_);
    return pack((kept[handle] = std::move(object))->info());
  }

  std::vector<Request> resolve(std::vector<SentRequest> all) {
    const std::lock_guard lock(handles_mutex_);
    std::vector<Request> requests;
    for (SentRequest& sent : all) {
      Request& request = requests.emplace_back(std::move(sent.request));
      if (sent.adapter) request.adapter = adapters_.at(*sent.adapter);
      for (const Handle image : sent.images) request.images.push_back(images_.at(image));
    }
    return requests;
  }

  Channel& channel_;
  const Collective& collective_;
  Leader& leader_;
  EngineCore& engine_;
  Outbox& outbox_;
  std::recursive_mutex order_mutex_;  // keeps statistics from overtaking newer ones
  std::mutex handles_mutex_;
  std::map<Handle, std::shared_ptr<const Adapter>> adapters_;
  std::map<Handle, std::shared_ptr<const Image>> images_;
};

}  // namespace

void serve_front_end(Peers& peers, const ProcessLimits& limits, const fs::path& address) {
  Channel channel(connect_to_front_end(peers, address));
  auto first = channel.receive();
  if (!first) await_end_of_job();

  Unpacker start(std::move(*first));
  const auto options = start.next<EngineOptions>();
  const auto identity = start.next<Digest>();
  Collective collective(peers);
  Leader leader(collective, options, identity);
  Outbox outbox;
  std::unique_ptr<EngineCore> engine;
  const auto thrown = attempt([&] {
    engine = make_local_engine(options, limits, outbox, settings_for_a_share(collective, identity),
                               peers.size() > 1 ? &leader : nullptr);
  });
  if (thrown) {
    channel.send(pack(Status(), std::optional<CallId>(0), thrown, std::string()));
    await_end_of_job();
  }

  EngineService service(channel, collective, leader, *engine, outbox);
  service.send_answer(0, [&] { return pack(leader.describe_job(engine->info())); });
  std::thread([&] { service.send_outputs(); }).detach();
  while (auto bytes = channel.receive()) service.take(std::move(*bytes));
  await_end_of_job();
}

}  // namespace graft
