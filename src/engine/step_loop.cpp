#include "engine/step_loop.h"

#include <algorithm>
#include <utility>

#include "base/messages.h"

namespace graft {

StepLoop::StepLoop(std::unique_ptr<StepDriver> stepper, Outbox& outbox)
    : outbox_(outbox),
      stepper_(std::move(stepper)),
      stats_(stepper_->count()),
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

void StepLoop::set_activity(Activity activity) {
  std::future<std::optional<std::string>> refusal;
  {
    const std::lock_guard lock(mutex_);
    if (failure_) throw EngineStoppedError(*failure_);
    refusal = inbox_.changes.emplace_back(ActivityChange{activity}).refusal.get_future();
    woken_.notify_one();
  }
  try {
    if (const auto message = refusal.get()) throw OptionError(*message);
  } catch (const std::future_error&) {  // the loop ended without making the change
    throw EngineStoppedError(failure().value_or(kEngineStopped));
  }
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
      if (!stepper_->is_running()) {
        publish();
        is_busy = false;
        continue;
      }
      stepper_->sample_held();
      publish();
      is_busy = stepper_->step();
      publish();
      stepper_->finish_unless_overlapped();
      publish();
      is_busy |= stepper_->supply_features();
    }
  } catch (const std::exception& exception) {
    error = std::string("The engine's step loop failed: ") + exception.what();
    {
      const std::lock_guard lock(mutex_);
      failure_ = error;
    }
    read_inbox(false);
  }
  stepper_->end_all(error.empty() ? FinishReason::kAbort : FinishReason::kError, error);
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

  if (inbox.resets_prefix_cache) stepper_->reset_prefix_cache();
  for (auto& sequence : inbox.arrivals) stepper_->add(std::move(sequence));
  for (auto& [id, mask] : inbox.masks) stepper_->allow_tokens(id, std::move(mask));
  for (const RequestId id : inbox.aborts) stepper_->abort(id);
  if (!goes_on) return false;
  for (ActivityChange& change : inbox.changes) {
    std::optional<std::string> refusal = stepper_->set_activity(change.activity);
    publish();
    change.refusal.set_value(std::move(refusal));
  }
  return true;
}

// Statistics first, so that whoever reads an output finds them up to date.
void StepLoop::publish() {
  {
    const std::lock_guard lock(mutex_);
    stats_ = stepper_->count();
  }
  outbox_.post(stepper_->take_outputs());
}

}  // namespace graft
