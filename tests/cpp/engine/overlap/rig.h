#pragma once

#include <chrono>
#include <map>
#include <memory>
#include <stdexcept>
#include <vector>

#include "engine/local_engine.h"
#include "engine/traffic.h"
#include "support/async_backend.h"
#include "support/ids.h"

namespace graft::test {

// An engine whose CPU backend poses as an asynchronous device, unless `is_asynchronous` is false.
// Read the records in `device` only after stopping the engine.
class Rig {
 public:
  explicit Rig(EngineOptions options, bool is_asynchronous = true) {
    options.device = "cpu";
    LoadSettings settings;
    if (is_asynchronous) {
      settings.wrap_backend = [this](std::unique_ptr<Backend> inner) {
        return std::make_unique<AsyncBackend>(std::move(inner), device);
      };
    }
    engine_ = make_local_engine(options, probe_process_limits(), outbox_, settings);
  }

  EngineCore& engine() { return *engine_; }

  // Gives the requests the next ids, from 1 on, and returns their outputs once all have ended.
  std::vector<Output> run(const std::vector<Job>& jobs) {
    const RequestId first = next_id_;
    next_id_ += jobs.size();
    engine_->submit(requests_of(*engine_, jobs), ids_from(first, jobs.size()));
    for (RequestId id = first; id < next_id_; ++id) allow_next(id);
    std::vector<Output> outputs;
    for (RequestId id = first; id < next_id_; ++id) outputs.push_back(wait_for(id));
    return outputs;
  }

  Output wait_for(RequestId id) {
    while (!outputs_[id].finish_reason) {
      std::vector<Output> news = outbox_.take(std::chrono::minutes(5));
      if (news.empty()) throw std::runtime_error("the engine is stuck");
      for (Output& later : news) add(std::move(later));
    }
    return outputs_[id];
  }

  FakeDevice device;

 private:
  // Allows a constrained request any token whose id differs in parity from its last token's.
  void allow_next(RequestId id) {
    const std::vector<TokenId>& tokens = outputs_[id].token_ids;
    const bool is_odd = !tokens.empty() && tokens.back() % 2 == 1;
    engine_->allow_tokens(id, std::vector<std::uint32_t>(8, is_odd ? 0x55555555 : 0xAAAAAAAA));
  }

  void add(Output later) {
    Output& all = outputs_[later.request_id];
    const auto prepend = [](auto& list, const auto& earlier) {
      list.insert(list.begin(), earlier.begin(), earlier.end());
    };
    prepend(later.token_ids, all.token_ids);
    prepend(later.logprobs, all.logprobs);
    prepend(later.prompt_logprobs, all.prompt_logprobs);
    all = std::move(later);
    allow_next(all.request_id);
  }

  Outbox outbox_;
  std::unique_ptr<EngineCore> engine_;
  RequestId next_id_ = 1;
  std::map<RequestId, Output> outputs_;
};

// The answer of a synchronous engine that has nothing else to do, and no prefix cache.
inline Output answer_alone(EngineOptions options, const Job& job) {
  options.enable_prefix_caching = false;
  return Rig(options, false).run({job}).front();
}

}  // namespace graft::test
