#include "engine/step_loop.h"

#include <algorithm>
#include <utility>

#include "base/messages.h"

namespace graft {
namespace {

constexpr const char* kOutOfMemory =
    "The engine ran out of memory. Lower --max-num-batched-tokens, --kv-cache-memory-bytes or the "
    "size of the images.";
constexpr const char* kNothingAllowed =
    "No token is left to choose: allowed_token_ids, bad_words, min_tokens and the output's "
    "constraint together rule out all of them. Loosen one of these.";
constexpr const char* kNotFinite =
    "The model computed a NaN or an infinity for this request. Check the adapter and the "
    "checkpoint; if they are sound, their values need --dtype float32.";

double seconds_between(Clock::time_point from, Clock::time_point to) {
  return std::chrono::duration<double>(to - from).count();
}

}  // namespace

StepLoop::StepLoop(Runner runner, FeatureSupply features, const SchedulerLimits& limits,
                   Outbox& outbox)
    : outbox_(outbox),
      caches_prefixes_(limits.enable_prefix_caching),
      runner_(std::move(runner)),
      features_(std::move(features)),
      scheduler_(limits),
      totals_{.num_accepted_tokens_per_position = std::vector<std::uint64_t>(
                  limits.lookup ? limits.lookup->num_speculative_tokens : 0)},
      stats_(totals_),
      thread_([this] { run(); }) {}

void StepLoop::submit(std::vector<std::unique_ptr<Sequence>> sequences) {
  const std::lock_guard lock(mutex_);
  if (failure_) throw EngineStoppedError(*failure_);
  std::ranges::move(sequences, std::back_inserter(inbox_.arrivals));
  woken_.notify_one();
}

void StepLoop::allow_tokens(RequestId id, std::vector<std::uint32_t> mask) {
  const std::lock_guard lock(mutex_);
  if (!failure_) inbox_.masks.emplace_back(id, std::move(mask));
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
    if (!failure_) failure_ = kEngineStopped;
    woken_.notify_one();
  }
  std::call_once(joined_, [this] { thread_.join(); });
}

EngineStats StepLoop::stats() const {
  const std::lock_guard lock(mutex_);
  EngineStats stats = stats_;
  stats.num_waiting += static_cast<int>(inbox_.arrivals.size());
  if (step_start_) stats.step_seconds_so_far = seconds_between(*step_start_, Clock::now());
  return stats;
}

std::optional<std::string> StepLoop::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void StepLoop::run() {
  std::string error;
  try {
    for (bool is_busy = false; read_inbox(!is_busy);) {
      accept(runner_.sample_held(scheduler_.running()));
      publish();
      is_busy = step();
      publish();
      is_busy |= supply_features();
    }
  } catch (const std::exception& exception) {
    error = std::string("The engine's step loop failed: ") + exception.what();
    {
      const std::lock_guard lock(mutex_);
      failure_ = error;
    }
    read_inbox(false);
  }
  for (const RequestId id : scheduler_.ids()) {
    end(id, error.empty() ? FinishReason::kAbort : FinishReason::kError, error);
  }
  features_.cancel();
  publish();
  const std::lock_guard lock(mutex_);
  step_start_.reset();
}

// Returns whether to go on.
bool StepLoop::read_inbox(bool may_sleep) {
  std::unique_lock lock(mutex_);
  step_start_.reset();
  if (may_sleep) woken_.wait(lock, [&] { return failure_ || !inbox_.empty(); });
  step_start_ = Clock::now();
  Inbox inbox = std::exchange(inbox_, {});
  stats_.num_waiting += static_cast<int>(inbox.arrivals.size());
  const bool goes_on = !failure_;
  lock.unlock();

  if (inbox.resets_prefix_cache) {
    scheduler_.reset_prefix_cache();
    features_.forget_all();
  }
  for (auto& sequence : inbox.arrivals) scheduler_.add(std::move(sequence));
  for (auto& [id, mask] : inbox.masks) {
    Sequence* sequence = scheduler_.find(id);
    if (sequence == nullptr || !sequence->is_constrained) continue;
    sequence->is_constrained = !mask.empty();
    sequence->mask = std::move(mask);
  }
  for (const RequestId id : inbox.aborts) end(id, FinishReason::kAbort);
  return goes_on;
}

// Returns whether there was anything to compute, as does the next.
bool StepLoop::step() {
  const std::vector<Chunk> chunks = scheduler_.schedule();
  runner_.copy_blocks(scheduler_.take_copies());
  if (chunks.empty()) return false;
  std::vector<Prediction> predictions;
  try {
    predictions = runner_.run(chunks);
  } catch (const std::bad_alloc&) {
    if (!runner_.can_give_up()) throw;
    for (const Chunk& chunk : chunks) end(chunk.sequence->id, FinishReason::kError, kOutOfMemory);
    // Blocks were published, and may have been taken, that now will not be filled.
    scheduler_.start_over();
    return true;
  }
  ++totals_.num_steps;
  for (const Chunk& chunk : chunks) totals_.num_computed_tokens += chunk.end - chunk.begin;
  accept(std::move(predictions));
  return true;
}

bool StepLoop::supply_features() {
  try {
    return features_.work_for(scheduler_.running());
  } catch (const std::bad_alloc&) {
    if (!runner_.can_give_up()) throw;
    for (const RequestId id : features_.cancel()) end(id, FinishReason::kError, kOutOfMemory);
    return true;
  }
}

void StepLoop::accept(std::vector<Prediction> predictions) {
  for (std::span<Prediction> rest = predictions; !rest.empty();) {
    std::size_t count = 1;
    while (count < rest.size() && rest[count].sequence == rest.front().sequence) ++count;
    for (Prediction& prediction : verify(rest.first(count))) {
      if (prediction.sampled.status != Sampled::Status::kOk) {
        fail(prediction);
        break;
      }
      accept(prediction);
    }
    rest = rest.subspan(count);
  }
}

// Settles a sequence's draft, if it has one. Returns those of its predictions that follow no wrong
// guess, which are the ones that steps without a draft would have made.
std::span<Prediction> StepLoop::verify(std::span<Prediction> predictions) {
  Sequence& sequence = *predictions.front().sequence;
  const auto draft = std::span(sequence.tokens).last(sequence.num_draft_tokens);
  if (draft.empty()) return predictions;
  int num_accepted = 0;
  for (; num_accepted < std::ssize(draft); ++num_accepted) {
    const Sampled& sampled = predictions[num_accepted].sampled;
    if (sampled.status != Sampled::Status::kOk) break;
    if (sampled.token.token_id != draft[num_accepted]) break;
    ++totals_.num_accepted_tokens_per_position[num_accepted];
  }
  ++totals_.num_drafts;
  totals_.num_draft_tokens += draft.size();
  scheduler_.settle(sequence, num_accepted);
  return predictions.first(num_accepted + 1);
}

void StepLoop::fail(const Prediction& prediction) {
  Sequence& sequence = *prediction.sequence;
  const bool is_finite = prediction.sampled.status != Sampled::Status::kNotFinite;
  if (!is_finite) {
    scheduler_.distrust(sequence);
    features_.forget(sequence.images);
    if (scheduler_.retry_alone(sequence)) return;
  }
  end(sequence.id, FinishReason::kError, is_finite ? kNothingAllowed : kNotFinite);
}

void StepLoop::accept(Prediction& prediction) {
  Sequence& sequence = *prediction.sequence;
  TokenLogprobs& token = prediction.sampled.token;
  if (prediction.is_prompt_token) {
    sequence.prompt_logprobs.push_back(std::move(token));
    return;
  }
  if (caches_prefixes_ && sequence.output().empty()) {
    totals_.num_prefix_queries += sequence.num_prompt_tokens;
    totals_.num_prefix_hits += sequence.num_cached_tokens;
  }
  if (sequence.classify) {
    end(sequence.id, FinishReason::kStop);
    outputs_.back().label_logits = std::move(prediction.label_logits);
    return;
  }
  ++totals_.num_generated_tokens;
  sequence.tokens.push_back(token.token_id);
  sequence.mask.clear();
  Output& output = add_output(sequence);
  output.token_ids = {token.token_id};
  if (sequence.params.logprobs) output.logprobs.push_back(std::move(token));
  output.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});

  if (sequence.stops_at(sequence.tokens.back())) {
    end(sequence.id, FinishReason::kStop);
  } else if (sequence.num_tokens() >= sequence.max_length) {
    end(sequence.id, FinishReason::kLength);
  }
}

Output& StepLoop::add_output(const Sequence& sequence) {
  return outputs_.emplace_back(Output{
      .request_id = sequence.id,
      .num_cached_tokens = sequence.num_cached_tokens,
      .queued_seconds =
          seconds_between(sequence.arrival_time, sequence.start_time.value_or(Clock::now()))});
}

void StepLoop::end(RequestId id, FinishReason reason, std::string error) {
  if (const auto sequence = scheduler_.remove(id)) {
    Output& output = add_output(*sequence);
    output.finish_reason = reason;
    output.error = std::move(error);
  }
}

// Statistics first, so that whoever reads an output finds them up to date.
void StepLoop::publish() {
  totals_.num_running = scheduler_.num_running();
  totals_.num_waiting = scheduler_.num_waiting();
  totals_.num_used_blocks = scheduler_.cache().num_held_blocks();
  totals_.num_preemptions = scheduler_.num_preemptions();
  {
    const std::lock_guard lock(mutex_);
    stats_ = totals_;
  }
  outbox_.post(std::exchange(outputs_, {}));
}

}  // namespace graft
