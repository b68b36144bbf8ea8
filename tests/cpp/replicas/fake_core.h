#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "base/digest.h"
#include "replicas/delivery.h"
#include "replicas/replica.h"

namespace graft::test {

inline constexpr int kFakeVocabSize = 64;

// A made-up model. A token depends on the request's id, as an unseeded draw does, and on all tokens
// before it. An empty mask allows any.
inline TokenId fake_token(RequestId id, const std::vector<TokenId>& before, const TokenMask& mask) {
  std::vector<TokenId> allowed;
  for (TokenId token = 0; token < kFakeVocabSize; ++token) {
    const std::size_t word = token / 32;
    if (mask.empty() || (word < mask.size() && (mask[word] >> token % 32 & 1) != 0)) {
      allowed.push_back(token);
    }
  }
  const Digest digest = Digest().with_value(id).with_bytes(std::as_bytes(std::span(before)));
  return allowed.at(digest.low % allowed.size());
}

class FakeAdapter final : public Adapter {
 public:
  FakeAdapter(std::string digest, std::atomic<int>& count)
      : info_{.digest = std::move(digest)}, count_(count) {
    ++count_;
  }
  ~FakeAdapter() override { --count_; }
  [[nodiscard]] const AdapterInfo& info() const override { return info_; }

 private:
  AdapterInfo info_;
  std::atomic<int>& count_;
};

// A replica that computes one token of each request whenever the test calls step(), and fails as a
// Connection does. It refuses an empty prompt.
class FakeCore final : public RemoteCore {
 public:
  explicit FakeCore(Outbox& outbox) : outbox_(outbox) {}

  void step() {
    const std::lock_guard lock(mutex_);
    std::vector<Output> outputs;
    for (auto& [id, run] : runs_) {
      if (activity != Activity::kRunning || (run.is_constrained && run.mask.empty())) continue;
      const TokenId token = fake_token(id + token_offset, run.tokens, std::exchange(run.mask, {}));
      run.tokens.push_back(token);
      Output& output = outputs.emplace_back(Output{id, {token}, {{.token_id = token}}});
      if (run.num_done++ == 0) output.prompt_logprobs.resize(1);
      if (run.num_done == run.max_tokens) output.finish_reason = FinishReason::kLength;
      ++stats_.num_generated_tokens;
    }
    std::erase_if(runs_,
                  [](const auto& one) { return one.second.num_done == one.second.max_tokens; });
    outbox_.post(std::move(outputs));
  }

  void die(bool is_crash = false) {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    failure_ = "A planted failure.";
    has_crashed_ = is_crash;
    for (const auto& [id, run] : std::exchange(runs_, {})) {
      outbox_.post({{.request_id = id, .finish_reason = FinishReason::kError, .error = *failure_}});
    }
  }

  void submit(std::vector<Request> requests, std::span<const RequestId> ids) override {
    if (before_submit) before_submit();
    const std::lock_guard lock(mutex_);
    require_alive();
    for (const Request& request : requests) {
      if (request.prompt_token_ids.empty()) throw RequestError("prompt is empty.");
    }
    auto id = ids.begin();
    for (const Request& request : requests) {
      for (int choice = 0; choice < request.num_choices; ++choice) {
        runs_[*id++] = {request.prompt_token_ids, request.sampling.max_tokens,
                        request.is_constrained};
      }
    }
  }

  void allow_tokens(RequestId id, TokenMask mask) override {
    const std::lock_guard lock(mutex_);
    if (!runs_.contains(id) || !runs_[id].is_constrained) return;
    runs_[id].is_constrained = !mask.empty();
    runs_[id].mask = std::move(mask);
  }

  void abort(RequestId id) override {
    const std::lock_guard lock(mutex_);
    if (runs_.erase(id) > 0)
      outbox_.post({{.request_id = id, .finish_reason = FinishReason::kAbort}});
  }

  std::shared_ptr<const Adapter> load_adapter(const std::filesystem::path& folder,
                                              const ChannelScales* /*scales*/) override {
    const std::lock_guard lock(mutex_);
    require_alive();
    if (!files.contains(folder)) throw AdapterError(Fault::kMissingFile, folder, "no such folder");
    return std::make_shared<FakeAdapter>(files.at(folder), num_adapters);
  }

  void set_activity(Activity to) override {
    const std::lock_guard lock(mutex_);
    require_alive();
    if (to == Activity::kRunning && !can_wake) throw OptionError("The cache no longer fits.");
    activity = to;
  }

  [[nodiscard]] EngineStats stats() const override {
    const std::lock_guard lock(mutex_);
    EngineStats stats = stats_;
    stats.num_running = static_cast<int>(runs_.size());
    stats.step_seconds_so_far = step_seconds;
    return stats;
  }

  [[nodiscard]] std::optional<std::string> failure() const override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  [[nodiscard]] bool has_crashed() override { return has_crashed_; }
  [[nodiscard]] const EngineInfo& info() const override { return facts; }
  void reset_prefix_cache() override {}
  void stop() override { die(); }

  // The tests with real replicas cover these.
  std::shared_ptr<const Adapter> load_mix(const std::vector<MixMember>&) override { unused(); }
  std::shared_ptr<const Adapter> write_moved_adapter(const std::filesystem::path&,
                                                     const ChannelScales&,
                                                     const std::filesystem::path&,
                                                     const std::string&) override {
    unused();
  }
  ChannelScales fit_channel_scales(const std::filesystem::path&) override { unused(); }
  std::vector<OriginalPart> original_parts() override { unused(); }
  ChannelScales load_channel_scales(const std::filesystem::path&) override { unused(); }
  std::shared_ptr<const Image> prepare_image(const Pixels&, const std::string&) override {
    unused();
  }

  EngineInfo facts{.block_size = 16, .num_blocks = 100};
  std::map<std::string, std::string> files;  // each adapter's folder and digest
  std::function<void()> before_submit;
  bool can_wake = true;
  RequestId token_offset = 0;  // any other value gives other tokens
  Activity activity = Activity::kRunning;
  std::atomic<int> num_adapters = 0;
  std::atomic<double> step_seconds = 0.0;

 private:
  struct Run {
    std::vector<TokenId> tokens;
    int max_tokens = 0;
    bool is_constrained = false;
    int num_done = 0;
    TokenMask mask;
  };

  [[noreturn]] static void unused() { throw std::logic_error("not a call for a FakeCore"); }
  void require_alive() const {
    if (failure_) throw EngineStoppedError(*failure_);
  }

  Outbox& outbox_;
  mutable std::mutex mutex_;
  std::map<RequestId, Run> runs_;
  EngineStats stats_;
  std::optional<std::string> failure_;
  std::atomic<bool> has_crashed_ = false;
};

}  // namespace graft::test
