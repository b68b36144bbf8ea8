#include "engine/stepper.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace graft {
namespace {

constexpr const char* kNothingAllowed =
    "No token is left to choose: allowed_token_ids, bad_words, min_tokens and the output's "
    "constraint together rule out all of them. Loosen one of these.";

}  // namespace

Stepper::Stepper(Runner runner, FeatureSupply features, const SchedulerLimits& limits,
                 std::unique_ptr<Drafter> drafter)
    : caches_prefixes_(limits.enable_prefix_caching),
      runner_(std::move(runner)),
      features_(std::move(features)),
      drafter_(std::move(drafter)),
      scheduler_(limits),
      totals_{.num_accepted_tokens_per_position =
                  std::vector<std::uint64_t>(drafter_ ? drafter_->max_draft_tokens() : 0)} {}

void Stepper::allow_tokens(RequestId id, std::vector<std::uint32_t>&& mask) {
  Sequence* sequence = scheduler_.find(id);
  if (sequence == nullptr || !sequence->is_constrained) return;
  sequence->is_constrained = !mask.empty();
  sequence->mask = std::move(mask);
}

void Stepper::reset_prefix_cache() {
  scheduler_.reset_prefix_cache();
  if (drafter_) drafter_->reset_prefix_cache();
  features_.forget_all();
}

std::optional<std::string> Stepper::set_activity(Activity activity) {
  finish();
  if (activity == Activity::kAsleep) {
    scheduler_.start_over();
    features_.forget_all();
    if (drafter_) drafter_->release_cache();
    runner_.release_cache();
  } else if (activity == Activity::kRunning) {
    try {
      if (drafter_) drafter_->allocate_cache();
      runner_.allocate_cache();
    } catch (const std::bad_alloc& error) {
      if (drafter_) drafter_->release_cache();
      return fmt::format(
          "The engine cannot wake up, as its KV cache no longer fits ({}). Free the memory that "
          "was taken while it slept, and try again.",
          error.what());
    }
  }
  is_running_ = activity == Activity::kRunning;
  return std::nullopt;
}

void Stepper::sample_held() { accept(Runner::collect(runner_.launch_held(scheduler_.running()))); }

bool Stepper::step() {
  std::vector<Chunk> chunks = scheduler_.schedule();
  if (drafter_ && !chunks.empty()) add_drafts(chunks);
  const Clock::time_point launch_time = Clock::now();
  runner_.copy_blocks(scheduler_.take_copies());
  std::optional<StepInFlight> next;
  try {
    if (!chunks.empty()) next.emplace(chunks, runner_.launch(chunks, drafter_.get()), launch_time);
  } catch (const std::bad_alloc& error) {
    if (!runner_.can_give_up()) throw;
    abandon_step(chunks, error);
    return true;
  }
  std::optional<StepInFlight> previous = std::exchange(in_flight_, std::move(next));
  if (previous) {
    unchecked_hits_ = scheduler_.latest_hits();
    collect(*previous);
    unchecked_hits_.clear();
    scheduler_.publish_known_tokens();
  }
  if (in_flight_) in_flight_->mark_sequences();
  return previous || in_flight_;
}

void Stepper::add_drafts(std::span<Chunk> chunks) {
  const Drafts drafts = drafter_->propose(chunks, scheduler_.spare_tokens(chunks));
  for (std::size_t i = 0; i < chunks.size(); ++i) scheduler_.add_draft(chunks[i], drafts[i]);
}

void Stepper::finish_unless_overlapped() {
  if (in_flight_ && !in_flight_->allows_overlap()) finish();
}

void Stepper::finish() {
  if (auto step = std::exchange(in_flight_, std::nullopt)) collect(*step);
}

void Stepper::collect(StepInFlight& step) {
  StepInFlight::Results results = step.collect();
  const Clock::time_point previous_end = std::exchange(collection_time_, Clock::now());
  ++totals_.num_steps;
  totals_.num_computed_tokens += step.num_tokens();
  for (const Sequence* sequence : results.ended_not_finite) invalidate_cached(*sequence);
  accept(std::move(results.predictions));
  if (drafter_) drafter_->record_step(step.time(previous_end, collection_time_));
}

// Fails the chunks of a step that could not be launched. The previous step's results are kept.
void Stepper::abandon_step(std::span<const Chunk> chunks, const std::bad_alloc& error) {
  std::vector<RequestId> ids;
  for (const Chunk& chunk : chunks) ids.push_back(chunk.sequence->id);
  finish();
  fail_for_memory(ids, error);
  // The abandoned step published blocks that it will never fill, and others may have hit them.
  scheduler_.start_over();
}

bool Stepper::supply_features() {
  try {
    return features_.work_for(scheduler_.running());
  } catch (const std::bad_alloc& error) {
    if (!runner_.can_give_up()) throw;
    fail_for_memory(features_.cancel(), error);
    return true;
  }
}

void Stepper::fail_for_memory(std::span<const RequestId> ids, const std::bad_alloc& error) {
  runner_.abandon_step();
  const std::string message = out_of_memory_message(error, runner_.is_asynchronous());
  for (const RequestId id : ids) end(id, FinishReason::kError, message);
}

void Stepper::accept(std::vector<Prediction> predictions) {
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

// Settles a sequence's draft, if it has one. Returns the predictions up to and including the first
// that differs from the draft: exactly those that decoding without a draft would make.
std::span<Prediction> Stepper::verify(std::span<Prediction> predictions) {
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
  drafter_->record_draft(sequence, num_accepted);
  scheduler_.settle(sequence, num_accepted);
  return predictions.first(num_accepted + 1);
}

void Stepper::fail(const Prediction& prediction) {
  Sequence& sequence = *prediction.sequence;
  const bool is_finite = prediction.sampled.status != Sampled::Status::kNotFinite;
  if (!is_finite) {
    invalidate_cached(sequence);
    if (scheduler_.retry_alone(sequence)) {
      if (in_flight_) in_flight_->drop(sequence);
      return;
    }
  }
  end(sequence.id, FinishReason::kError, is_finite ? kNothingAllowed : kNotFiniteMessage,
      is_finite);
}

// Removes a sequence's entries from the prefix and image feature caches. Sequences admitted with a
// cache hit while its step was in flight may have read those entries, so they restart.
void Stepper::invalidate_cached(const Sequence& sequence) {
  scheduler_.invalidate_cached(sequence);
  features_.forget(sequence.images);
  for (const RequestId id : std::exchange(unchecked_hits_, {})) {
    Sequence& taker = *scheduler_.find(id);
    scheduler_.invalidate_cached(taker);
    scheduler_.restart(taker);
    if (in_flight_) in_flight_->drop(taker);
  }
}

void Stepper::accept(Prediction& prediction) {
  Sequence& sequence = *prediction.sequence;
  TokenLogprobs& token = prediction.sampled.token;
  if (prediction.is_prompt_token) {
    sequence.prompt_logprobs.push_back(std::move(token));
    return;
  }
  if (sequence.pooling && !sequence.pooling->add(prediction.pooled)) return;
  if (caches_prefixes_ && sequence.output().empty()) {
    totals_.num_prefix_queries += sequence.num_prompt_tokens;
    totals_.num_prefix_hits += sequence.num_cached_tokens;
  }
  if (sequence.pooling) {
    // Ending the request may free its adapter, and with that its plan.
    const auto adapter = sequence.adapter;
    PoolingJob job = std::move(*sequence.pooling);
    end(sequence.id, FinishReason::kStop);
    return job.finish(outputs_.back());
  }
  ++totals_.num_generated_tokens;
  sequence.tokens.push_back(token.token_id);
  sequence.mask.clear();
  Output& output = add_output(sequence);
  output.token_ids = {token.token_id};
  if (sequence.params->logprobs) output.logprobs.push_back(std::move(token));
  output.prompt_logprobs = std::exchange(sequence.prompt_logprobs, {});

  if (sequence.stops_at(sequence.tokens.back())) {
    end(sequence.id, FinishReason::kStop);
  } else if (sequence.num_tokens() >= sequence.max_length) {
    end(sequence.id, FinishReason::kLength);
  }
}

Output& Stepper::add_output(const Sequence& sequence) {
  return outputs_.emplace_back(Output{
      .request_id = sequence.id,
      .num_cached_tokens = sequence.num_cached_tokens,
      .queued_seconds =
          seconds_between(sequence.arrival_time, sequence.start_time.value_or(Clock::now()))});
}

void Stepper::end(RequestId id, FinishReason reason, std::string error, bool no_token_allowed) {
  std::unique_ptr<Sequence> sequence = scheduler_.remove(id);
  if (!sequence) return;
  Output& output = add_output(*sequence);
  output.finish_reason = reason;
  output.error = std::move(error);
  output.no_token_allowed = no_token_allowed;
  if (in_flight_) in_flight_->keep_ended(std::move(sequence));
}

void Stepper::end_all(FinishReason reason, const std::string& error) {
  in_flight_.reset();
  for (const RequestId id : scheduler_.ids()) end(id, reason, error);
  features_.cancel();
}

const EngineStats& Stepper::count() {
  totals_.num_running = scheduler_.num_running();
  totals_.num_waiting = scheduler_.num_waiting();
  totals_.num_used_blocks = scheduler_.cache().num_held_blocks();
  totals_.num_preemptions = scheduler_.num_preemptions();
  return totals_;
}

}  // namespace graft
