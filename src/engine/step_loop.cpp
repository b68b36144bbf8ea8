#include "engine/step_loop.h"

#include <algorithm>
#include <utility>

namespace graft {
namespace {

std::string explain(Sampled::Status status) {
  if (status == Sampled::Status::kNothingAllowed) {
    return "allowed_token_ids leaves no token to choose while min_tokens bans the stop tokens. "
           "Allow another token, or lower min_tokens.";
  }
  return "The model computed a NaN or an infinity for this request. Check the adapter and the "
         "checkpoint; if they are sound, their values need --dtype float32.";
}

}  // namespace

StepLoop::StepLoop(const Model& model, Backend& backend, KvCache cache,
                   const SchedulerLimits& limits, Outbox& outbox)
    : model_(model),
      backend_(backend),
      outbox_(outbox),
      cache_(std::move(cache)),
      scheduler_(limits),
      thread_([this] { run(); }) {}

void StepLoop::submit(std::vector<std::unique_ptr<Sequence>> sequences) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw EngineStoppedError(*failure_);
  std::ranges::move(sequences, std::back_inserter(inbox_.arrivals));
  woken_.notify_one();
}

void StepLoop::abort(RequestId id) {
  const std::lock_guard lock(mutex_);
  if (!failure_) inbox_.aborts.push_back(id);
  woken_.notify_one();
}

void StepLoop::reset_prefix_cache() {
  const std::lock_guard lock(mutex_);
  inbox_.resets_prefix_cache = true;
  woken_.notify_one();
}

void StepLoop::stop() {
  {
    const std::lock_guard lock(mutex_);
    if (!failure_) failure_ = "The engine has been stopped.";
    woken_.notify_one();
  }
  std::call_once(joined_, [this] { thread_.join(); });
}

EngineStats StepLoop::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.num_waiting += static_cast<int>(inbox_.arrivals.size());
  return stats;
}

std::optional<std::string> StepLoop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void StepLoop::run() {
  std::string error;
  try {
    while (read_inbox()) {
      step();
      publish();
    }
  } catch (const std::exception& exception) {
    error = std::string("The engine's step loop failed: ") + exception.what();
    {
      const std::lock_guard lock(mutex_);
      failure_ = error;
    }
    read_inbox();
  }
  for (const RequestId id : scheduler_.ids()) {
    end(id, error.empty() ? FinishReason::kAbort : FinishReason::kError, error);
  }
  publish();
}

// Waits until there is something to do. Returns whether to go on.
bool StepLoop::read_inbox() {
  std::unique_lock lock(mutex_);
  const bool has_work = scheduler_.num_running() + scheduler_.num_waiting() > 0;
  woken_.wait(lock, [&] { return has_work || failure_ || !inbox_.empty(); });
  Inbox inbox = std::exchange(inbox_, {});
  stats_.num_waiting += static_cast<int>(inbox.arrivals.size());
  const bool goes_on = !failure_;
  lock.unlock();

  if (inbox.resets_prefix_cache) scheduler_.reset_prefix_cache();
  for (auto& sequence : inbox.arrivals) scheduler_.add(std::move(sequence));
  for (const RequestId id : inbox.aborts) end(id, FinishReason::kAbort);
  if (!inbox.aborts.empty()) publish();
  return goes_on;
}

void StepLoop::step() {
  const std::vector<Chunk> chunks = scheduler_.schedule();
  if (chunks.empty()) return;
  std::vector<Prediction> predictions;
  try {
    predictions = run_step(chunks, model_, backend_, cache_);
  } catch (const std::bad_alloc&) {
    // Blocks were published that now will not be filled.
    scheduler_.reset_prefix_cache();
    for (const Chunk& chunk : chunks) {
      end(chunk.sequence->id, FinishReason::kError,
          "The engine ran out of memory. Lower --max-num-batched-tokens or "
          "--kv-cache-memory-bytes.");
    }
    return;
  }
  ++totals_.num_steps;
  for (const Chunk& chunk : chunks) totals_.num_computed_tokens += chunk.end - chunk.begin;

  const Sequence* failed = nullptr;
  for (Prediction& prediction : predictions) {
    if (prediction.sequence == failed) continue;
    if (prediction.sampled.status == Sampled::Status::kOk) {
      accept(prediction);
    } else {
      failed = prediction.sequence;
      scheduler_.distrust(*failed);
      end(failed->id, FinishReason::kError, explain(prediction.sampled.status));
    }
  }
}

void StepLoop::accept(Prediction& prediction) {
  Sequence& sequence = *prediction.sequence;
  TokenLogprobs& token = prediction.sampled.token;
  if (prediction.is_prompt_token) {
    sequence.prompt_logprobs.push_back(std::move(token));
    return;
  }
  if (sequence.classify) {
    end(sequence.id, FinishReason::kStop);
    outputs_.back().label_logits = std::move(prediction.label_logits);
    return;
  }
  ++totals_.num_generated_tokens;
  sequence.tokens.push_back(token.token_id);
  Output& output = outputs_.emplace_back(Output{sequence.id, {token.token_id}});
  if (sequence.params.logprobs) output.logprobs.push_back(std::move(token));
  output.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});
  output.num_cached_tokens = sequence.num_cached_tokens;

  if (std::ranges::count(sequence.stop_token_ids, sequence.tokens.back()) > 0) {
    end(sequence.id, FinishReason::kStop);
  } else if (sequence.num_tokens() >= sequence.max_length) {
    end(sequence.id, FinishReason::kLength);
  }
}

void StepLoop::end(RequestId id, FinishReason reason, std::string error) {
  if (const auto sequence = scheduler_.remove(id)) {
    outputs_.push_back({.request_id = id,
                        .num_cached_tokens = sequence->num_cached_tokens,
                        .finish_reason = reason,
                        .error = std::move(error)});
  }
}

// Statistics first, so that whoever reads an output finds them up to date.
void StepLoop::publish() {
  totals_.num_running = scheduler_.num_running();
  totals_.num_waiting = scheduler_.num_waiting();
  totals_.num_used_blocks = scheduler_.num_used_blocks();
  totals_.num_preemptions = scheduler_.num_preemptions();
  {
    const std::lock_guard lock(mutex_);
    stats_ = totals_;
  }
  outbox_.post(std::exchange(outputs_, {}));
}

}  // namespace graft
