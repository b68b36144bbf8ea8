#include "engine/scheduler.h"

#include <algorithm>
#include <set>
#include <utility>

namespace graft {
namespace {

std::pair<std::int64_t, RequestId> rank_of(const std::unique_ptr<Sequence>& sequence) {
  return {sequence->priority, sequence->id};
}

}  // namespace

void Scheduler::add(std::unique_ptr<Sequence> sequence) {
  const auto place = std::ranges::upper_bound(waiting_, rank_of(sequence), {}, rank_of);
  waiting_.insert(place, std::move(sequence));
}

std::vector<Chunk> Scheduler::schedule() {
  cache_.begin_step();
  std::vector<Chunk> chunks;
  bool may_admit = true;
  for (int next = 0, budget = limits_.max_num_batched_tokens; budget > 0;) {
    if (may_admit && !waiting_.empty() &&
        (next == num_running() || rank_of(waiting_.front()) < rank_of(running_[next]))) {
      may_admit = admit_first(next);
    }
    if (next == num_running()) break;
    Sequence& sequence = *running_[next];
    if (std::exchange(sequence.was_held_up, false) && can_skip_ahead(sequence)) {
      send_back(next);
      continue;
    }
    if (!grow(sequence)) break;
    ++next;

    const int begin = sequence.num_computed;
    const int end =
        sequence.images.chunk_end(begin, begin + std::min(budget, sequence.num_tokens() - begin));
    if (end == begin) continue;
    chunks.push_back(
        {&sequence, begin, end, cache_.advance(sequence.cache, sequence.tokens, begin, end)});
    sequence.num_computed = end;
    budget -= end - begin;
  }
  return chunks;
}

// Moves the first waiting sequence to `place` among the running ones, if there is room for it.
bool Scheduler::admit_first(int place) {
  Sequence& sequence = *waiting_.front();
  if (num_running() >= limits_.max_num_seqs || !has_adapter_slot(sequence)) return false;
  // With a spare block for each sequence, nobody is preempted again for a block's worth of steps.
  const int num_spare = running_.empty() ? 0 : num_running() + 1;
  const auto num_cached =
      cache_.start(sequence.cache, sequence.tokens, sequence.first_wanted_index(), num_spare);
  if (!num_cached) return false;

  sequence.num_computed = *num_cached;
  if (!sequence.was_preempted) sequence.num_cached_tokens = *num_cached;
  if (!sequence.start_time) sequence.start_time = Clock::now();
  running_.insert(running_.begin() + place, std::move(waiting_.front()));
  waiting_.pop_front();
  return true;
}

bool Scheduler::has_adapter_slot(const Sequence& sequence) const {
  if (!limits_.max_loras || sequence.adapter == nullptr) return true;
  std::set<const LoraAdapter*> adapters = {sequence.adapter.get()};
  for (const auto& running : running_) adapters.insert(running->adapter.get());
  adapters.erase(nullptr);
  return static_cast<int>(adapters.size()) <= *limits_.max_loras;
}

// Whether others have computed more of a sequence's prefix than it has, so that it would gain by
// starting again.
bool Scheduler::can_skip_ahead(Sequence& sequence) const {
  return cache_.count_cached(sequence.cache, sequence.tokens, sequence.first_wanted_index()) >
         sequence.num_computed;
}

// Finds a running sequence its blocks, at the cost of later ones. False if it had to yield itself.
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
  send_back(num_running() - 1);
}

// A waiting sequence holds nothing that it can make again.
void Scheduler::send_back(int place) {
  std::unique_ptr<Sequence> sequence = std::move(running_[place]);
  running_.erase(running_.begin() + place);
  cache_.release(sequence->cache);
  sequence->num_computed = 0;
  sequence->images.drop_features();
  sequence->held_logits = std::vector<float>();
  add(std::move(sequence));
}

void Scheduler::start_over() {
  while (!running_.empty()) preempt_last();
  reset_prefix_cache();
}

Sequence* Scheduler::find(RequestId id) const {
  for (const auto* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, &Sequence::id);
    if (found != queue->end()) return found->get();
  }
  return nullptr;
}

std::unique_ptr<Sequence> Scheduler::remove(RequestId id) {
  for (auto* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find(*queue, id, &Sequence::id);
    if (found == queue->end()) continue;
    std::unique_ptr<Sequence> sequence = std::move(*found);
    queue->erase(found);
    cache_.release(sequence->cache);
    return sequence;
  }
  return nullptr;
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
