#include "ranks/remote_engine.h"

#include <cstdlib>
#include <utility>

#include "base/messages.h"
#include "ranks/connection.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

// An Adapter or an Image that the ranks hold until this is destroyed.
template <class Base, class Info>
class Remote final : public Base {
 public:
  // Waits for the answer to the call that makes it.
  Remote(std::shared_ptr<Connection> connection, CallId call)
      : connection_(std::move(connection)), handle_(call), info_(connection_->answer<Info>(call)) {}
  Remote(const Remote&) = delete;
  Remote& operator=(const Remote&) = delete;
  ~Remote() override { connection_->tell(Method::kRelease, handle_); }

  [[nodiscard]] const Info& info() const override { return info_; }

  static Handle handle_of(const Base* object, const Connection& connection, const char* refusal) {
    const auto* remote = dynamic_cast<const Remote*>(object);
    if (remote == nullptr || remote->connection_.get() != &connection) throw RequestError(refusal);
    return remote->handle_;
  }

 private:
  std::shared_ptr<Connection> connection_;
  Handle handle_;
  Info info_;
};

using RemoteAdapter = Remote<Adapter, AdapterInfo>;
using RemoteImage = Remote<Image, ImageInfo>;

// Ranks share neither this process's working directory nor, on other machines, its environment.
fs::path for_ranks(const fs::path& path) { return path.empty() ? path : fs::absolute(path); }

EngineOptions for_ranks(EngineOptions options) {
  for (fs::path* path : {&options.model, &options.hf_config_path, &options.mmproj}) {
    *path = for_ranks(*path);
  }
  const char* instruction_set = std::getenv("GRAFT_ISA");
  if (options.instruction_set.empty() && instruction_set != nullptr) {
    options.instruction_set = instruction_set;
  }
  return options;
}

class RemoteEngine final : public RemoteCore {
 public:
  RemoteEngine(const EngineOptions& options, const Digest& identity,
               const std::optional<Seating>& seating, Outbox& outbox)
      : connection_(std::make_shared<Connection>(for_ranks(options), identity, seating, outbox)) {
    try {
      info_ = connection_->answer<EngineInfo>(0);
    } catch (const EngineStoppedError& error) {
      throw OptionError(std::string("The model did not load. ") + error.what());
    }
  }
  RemoteEngine(const RemoteEngine&) = delete;
  RemoteEngine& operator=(const RemoteEngine&) = delete;
  ~RemoteEngine() override { connection_->close(); }

  [[nodiscard]] const EngineInfo& info() const override { return info_; }

  std::shared_ptr<const Adapter> load_adapter(const fs::path& folder,
                                              const ChannelScales* scales) override {
    return make<RemoteAdapter>(Method::kLoadAdapter, for_ranks(folder),
                               scales == nullptr ? std::nullopt : std::optional(*scales));
  }

  std::shared_ptr<const Adapter> load_mix(const std::vector<MixMember>& members) override {
    std::vector<MixMember> sent = members;
    for (MixMember& member : sent) member.folder = for_ranks(member.folder);
    return make<RemoteAdapter>(Method::kLoadMix, sent);
  }

  std::shared_ptr<const Adapter> write_moved_adapter(const fs::path& folder,
                                                     const ChannelScales& scales,
                                                     const fs::path& out,
                                                     const std::string& base_model_name) override {
    return make<RemoteAdapter>(Method::kWriteMovedAdapter, for_ranks(folder), scales,
                               for_ranks(out), base_model_name);
  }

  ChannelScales fit_channel_scales(const fs::path& original) override {
    return call<ChannelScales>(Method::kFitChannelScales, for_ranks(original));
  }

  std::vector<OriginalPart> original_parts() override {
    return call<std::vector<OriginalPart>>(Method::kOriginalParts);
  }

  ChannelScales load_channel_scales(const fs::path& file) override {
    return call<ChannelScales>(Method::kLoadChannelScales, for_ranks(file));
  }

  std::shared_ptr<const Image> prepare_image(const Pixels& pixels,
                                             const std::string& mm_processor_kwargs) override {
    return make<RemoteImage>(Method::kPrepareImage, pixels.width, pixels.height,
                             std::vector(pixels.rgb.begin(), pixels.rgb.end()),
                             mm_processor_kwargs);
  }

  void submit(std::vector<Request> requests, std::span<const RequestId> ids) override {
    std::vector<SentRequest> all;
    for (Request& request : requests) {
      SentRequest& sent = all.emplace_back(SentRequest{std::move(request)});
      if (const Adapter* adapter = sent.request.adapter.get()) {
        sent.adapter = RemoteAdapter::handle_of(adapter, *connection_, kForeignAdapter);
      }
      for (const auto& image : sent.request.images) {
        sent.images.push_back(RemoteImage::handle_of(image.get(), *connection_, kForeignImage));
      }
    }
    connection_->submit(all, {ids.begin(), ids.end()});
  }

  void allow_tokens(RequestId id, std::vector<std::uint32_t> mask) override {
    connection_->tell(Method::kAllowTokens, id, mask);
  }
  void abort(RequestId id) override { connection_->tell(Method::kAbort, id); }
  void reset_prefix_cache() override { connection_->tell(Method::kResetPrefixCache); }
  void set_activity(Activity activity) override { call<Activity>(Method::kSetActivity, activity); }
  void stop() override { connection_->close(); }

  [[nodiscard]] EngineStats stats() const override { return connection_->stats(); }
  [[nodiscard]] std::optional<std::string> failure() const override {
    return connection_->failure();
  }
  [[nodiscard]] bool has_crashed() override { return connection_->has_crashed(); }

 private:
  template <class Result, class... Arguments>
  Result call(Method method, const Arguments&... arguments) {
    return connection_->answer<Result>(connection_->ask(method, arguments...));
  }

  template <class Object, class... Arguments>
  std::shared_ptr<const Object> make(Method method, const Arguments&... arguments) {
    return std::make_shared<const Object>(connection_, connection_->ask(method, arguments...));
  }

  std::shared_ptr<Connection> connection_;
  EngineInfo info_;
};

}  // namespace

std::unique_ptr<RemoteCore> make_remote_engine(const EngineOptions& options, const Digest& identity,
                                               const std::optional<Seating>& seating,
                                               Outbox& outbox) {
  return std::make_unique<RemoteEngine>(options, identity, seating, outbox);
}

}  // namespace graft
