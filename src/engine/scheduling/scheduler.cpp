#include "engine/scheduling/scheduler.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

namespace graft {
namespace {

using Queue = std::deque<std::unique_ptr<Sequence>>;

std::tuple<std::int64_t, bool, std::uint64_t> queue_order_of(const Sequence& sequence) {
  return {sequence.priority, sequence.is_extra, sequence.arrival_order};
}

constexpr auto kQueueOrder = [](const std::unique_ptr<Sequence>& sequence) {
  return queue_order_of(*sequence);
};

int tokens_left(const Sequence& sequence) { return sequence.num_tokens() - sequence.num_computed; }

// The sequence's index in `queue`, or -1.
int index_in(const Queue& queue, const Sequence& sequence) {
  const auto found = std::ranges::lower_bound(queue, queue_order_of(sequence), {}, kQueueOrder);
  const bool is_there = found != queue.end() && found->get() == &sequence;
  return is_there ? static_cast<int>(found - queue.begin()) : -1;
}

void insert(Queue& queue, std::unique_ptr<Sequence> sequence) {
  const auto place = std::ranges::upper_bound(queue, queue_order_of(*sequence), {}, kQueueOrder);
  queue.insert(place, std::move(sequence));
}

std::unique_ptr<Sequence> extract(Queue& queue, int place) {
  std::unique_ptr<Sequence> sequence = std::move(queue[place]);
  queue.erase(queue.begin() + place);
  return sequence;
}

}  // namespace

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
  by_id_.emplace(sequence->id, sequence.get());
  Submission& submission = submissions_[sequence->submission_id];
  sequence->arrival_order = next_turn_++;
  sequence->is_extra = submission.num_regular >= std::max(1, limits_.max_num_seqs / 8);
  if (sequence->is_extra) {
    submission.extras.insert(sequence->id);
  } else {
    ++submission.num_regular;
  }
  insert(waiting_, std::move(sequence));
}

std::vector<Chunk> Scheduler::schedule() {
  cache_.begin_step();
  latest_hits_.clear();
  scheduled_from_slots_.clear();
  std::vector<Chunk> chunks;
  bool may_admit = true;
  int budget = limits_.max_num_batched_tokens;
  std::optional<Reserve> reserve;
  for (int next = 0; budget > 0;) {
    if (may_admit && !waiting_.empty() &&
        (next == num_running() ||
         queue_order_of(*waiting_.front()) < queue_order_of(*running_[next]))) {
      may_admit = admit_first(next);
    }
    if (next == num_running()) break;
    Sequence& sequence = *running_[next];
    if (std::exchange(sequence.was_skipped, false) && can_skip_ahead(sequence)) {
      requeue(next);
      continue;
    }
    if (!grow(sequence)) break;
    ++next;

    const int left = tokens_left(sequence);
    if (!reserve && left >= budget) reserve = reserve_behind(next - 1, budget);
    int count = std::min(budget - (reserve ? reserve->release(sequence) : 0), left);
    if (limits_.max_chunk_tokens > 0) count = std::min(count, limits_.max_chunk_tokens);
    if (count <= 0) {
      sequence.was_skipped = left > 0;
      continue;
    }
    const int begin = sequence.num_computed;
    const int end = sequence.images.chunk_end(begin, begin + count);
    if (end == begin) continue;
    chunks.push_back(
        {&sequence, begin, end, cache_.advance(sequence.cache, sequence.tokens, begin, end)});
    if (sequence.has_token_in_slot()) scheduled_from_slots_.push_back(sequence.id);
    sequence.num_computed = end;
    budget -= end - begin;
  }
  return chunks;
}

int Scheduler::Reserve::release(const Sequence& sequence) {
  if (const auto share = shares.extract(sequence.id)) num_tokens -= share.mapped();
  return num_tokens;
}

Scheduler::Reserve Scheduler::reserve_behind(int place, int budget) const {
  std::vector<const Sequence*> behind;
  int num_extras = 0;
  for (int i = place + 1; i < num_running(); ++i) {
    behind.push_back(running_[i].get());
    num_extras += running_[i]->is_extra ? 1 : 0;
  }
  int num_free = limits_.max_num_seqs - num_running();
  for (const auto& waiting : waiting_) {
    if (num_free-- + (waiting->is_extra ? 0 : num_extras) <= 0) break;
    behind.push_back(waiting.get());
  }
  std::ranges::stable_sort(
      behind, {}, [](const Sequence* one) { return std::pair(one->is_extra, tokens_left(*one)); });

  Reserve reserve;
  for (const Sequence* sequence : behind) {
    // Reserve only for much shorter sequences. Prompts of similar length finish sooner on average
    // if they are prefilled one after another.
    if (tokens_left(*sequence) > tokens_left(*running_[place]) / 4) continue;
    const int share = std::min(tokens_left(*sequence), budget / 2 - reserve.num_tokens);
    reserve.shares.emplace(sequence->id, share);
    reserve.num_tokens += share;
  }
  return reserve;
}

int Scheduler::spare_tokens(std::span<const Chunk> chunks) const {
  int budget = limits_.max_num_batched_tokens;
  for (const Chunk& chunk : chunks) budget -= chunk.end - chunk.begin;
  return std::max(budget, 0);
}

void Scheduler::add_draft(Chunk& chunk, std::span<const TokenId> draft) {
  if (draft.empty()) return;
  Sequence& sequence = *chunk.sequence;
  const int count = cache_.add_draft(sequence.cache, chunk.begin, chunk.end,
                                     static_cast<int>(draft.size()), chunk.state);
  std::copy_n(draft.begin(), count, std::back_inserter(sequence.tokens));
  sequence.num_draft_tokens = count;
  chunk.end += count;
}

void Scheduler::settle(Sequence& sequence, int num_accepted) {
  const int begin = sequence.num_settled_tokens();
  sequence.num_computed = begin + num_accepted;
  cache_.settle(sequence.cache, std::span(sequence.tokens).first(sequence.num_computed), begin);
  sequence.tokens.resize(begin);
  sequence.num_draft_tokens = 0;
}

void Scheduler::publish_known_tokens() {
  for (const RequestId id : std::exchange(scheduled_from_slots_, {})) {
    Sequence* sequence = find(id);
    // The token may have ended the sequence, or the step may have been abandoned.
    if (sequence == nullptr || sequence->num_computed == 0) continue;
    cache_.publish_last_block(sequence->cache, sequence->tokens);
  }
}

// Moves the first waiting sequence to index `place` of running_, if there is room for it.
bool Scheduler::admit_first(int place) {
  Sequence& sequence = *waiting_.front();
  if (sequence.is_in_flight) return false;
  if (!has_adapter_slot(sequence)) return false;
  std::optional<int> num_cached;
  while (!(num_cached = start(sequence))) {
    if (sequence.is_extra || place == num_running() || !running_.back()->is_extra) return false;
    preempt_last();
  }

  sequence.num_computed = *num_cached;
  if (*num_cached > 0) latest_hits_.push_back(sequence.id);
  if (!sequence.was_preempted) sequence.num_cached_tokens = *num_cached / kBlockSize * kBlockSize;
  if (!sequence.start_time) sequence.start_time = Clock::now();
  running_.insert(running_.begin() + place, extract(waiting_, 0));
  return true;
}

// Gives a waiting sequence its first blocks, if there is room. Returns how many tokens are cached.
std::optional<int> Scheduler::start(Sequence& sequence) {
  if (num_running() >= limits_.max_num_seqs) return std::nullopt;
  // With a spare block for each sequence, all can decode kBlockSize tokens without a preemption.
  const int num_spare = running_.empty() ? 0 : num_running() + 1;
  sequence.copy_prompt();
  return cache_.start(sequence.cache, sequence.tokens, sequence.first_logits_index(), num_spare);
}

bool Scheduler::has_adapter_slot(const Sequence& sequence) const {
  if (!limits_.max_loras || sequence.adapter == nullptr) return true;
  std::set<const LoraAdapter*> others;
  for (const auto& running : running_) {
    if (running->adapter == sequence.adapter) return true;
    if (running->adapter != nullptr) others.insert(running->adapter.get());
  }
  return std::ssize(others) < *limits_.max_loras;
}

// Whether the prefix cache now holds more of a sequence than the sequence has computed, so that
// restarting it would skip work.
bool Scheduler::can_skip_ahead(Sequence& sequence) const {
  return cache_.count_cached(sequence.cache, sequence.tokens, sequence.first_logits_index()) >
         sequence.num_computed;
}

// Allocates a running sequence's blocks, preempting from the back of the queue as needed. Returns
// false if the sequence itself was preempted.
bool Scheduler::grow(Sequence& sequence) {
  while (!cache_.grow(sequence.cache, sequence.num_computed, sequence.num_tokens())) {
    const bool is_last = running_.back().get() == &sequence;
    preempt_last();
    if (is_last) return false;
  }
  return true;
}

void Scheduler::preempt_last() {
  running_.back()->was_preempted = true;
  ++num_preemptions_;
  requeue(num_running() - 1);
}

// Moves a running sequence to the waiting queue, and frees everything that it can recompute.
void Scheduler::requeue(int place) {
  std::unique_ptr<Sequence> sequence = extract(running_, place);
  cache_.release(sequence->cache);
  sequence->num_computed = 0;
  sequence->images.drop_features();
  sequence->holds_logits = false;
  sequence->held_logits.reset();
  if (sequence->draft_state) sequence->draft_state->release();
  insert(waiting_, std::move(sequence));
}

bool Scheduler::retry_alone(Sequence& sequence) {
  if (!std::exchange(sequence.cache.may_hold_foreign_tokens, false)) return false;
  sequence.takes_drafts = false;
  sequence.cache.may_copy = false;
  restart(sequence);
  return true;
}

void Scheduler::restart(Sequence& sequence) {
  sequence.tokens.resize(sequence.num_settled_tokens());
  sequence.num_draft_tokens = 0;
  sequence.was_preempted = true;
  if (const int place = index_in(running_, sequence); place >= 0) requeue(place);
}

void Scheduler::start_over() {
  while (!running_.empty()) preempt_last();
  reset_prefix_cache();
}

Sequence* Scheduler::find(RequestId id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

std::unique_ptr<Sequence> Scheduler::remove(RequestId id) {
  const auto entry = by_id_.extract(id);
  if (entry.empty()) return nullptr;
  Queue& queue = queue_of(*entry.mapped());
  std::unique_ptr<Sequence> sequence = extract(queue, index_in(queue, *entry.mapped()));
  cache_.release(sequence->cache);
  sequence->draft_state.reset();

  Submission& submission = submissions_.at(sequence->submission_id);
  if (sequence->is_extra) {
    submission.extras.erase(id);
  } else if (!submission.extras.empty()) {
    promote(*find(submission.extras.extract(submission.extras.begin()).value()));
  } else if (--submission.num_regular == 0) {
    submissions_.erase(sequence->submission_id);
  }
  return sequence;
}

// Makes an extra sequence regular, and queues it as if it had just arrived.
void Scheduler::promote(const Sequence& extra) {
  Queue& queue = queue_of(extra);
  std::unique_ptr<Sequence> sequence = extract(queue, index_in(queue, extra));
  sequence->is_extra = false;
  sequence->arrival_order = next_turn_++;
  insert(queue, std::move(sequence));
}

Queue& Scheduler::queue_of(const Sequence& sequence) {
  return index_in(running_, sequence) >= 0 ? running_ : waiting_;
}

std::vector<RequestId> Scheduler::ids() const {
  std::vector<RequestId> all;
  for (const auto* queue : {&running_, &waiting_}) {
    for (const auto& sequence : *queue) all.push_back(sequence->id);
  }
  return all;
}

std::vector<Sequence*> Scheduler::running() const {
  std::vector<Sequence*> all;
  all.reserve(running_.size());
  for (const auto& sequence : running_) all.push_back(sequence.get());
  return all;
}

}  // namespace graft
