#include "engine/scheduler.h"

#include <algorithm>
#include <set>

#include "base/arithmetic.h"

namespace graft {
namespace {

int num_missing_blocks(const Sequence& sequence) {
  return ceil_div(sequence.num_tokens(), kBlockSize) - static_cast<int>(sequence.blocks.size());
}

const Digest& block_key(Sequence& sequence, std::size_t block) {
  std::vector<Digest>& keys = sequence.block_keys;
  while (keys.size() <= block) {
    const auto tokens = std::span(sequence.tokens).subspan(keys.size() * kBlockSize, kBlockSize);
    Digest key = keys.empty() ? sequence.cache_root : keys.back();
    if (sequence.adapter_start > 0 && sequence.adapter_start / kBlockSize == std::ssize(keys)) {
      key = key.with_value(sequence.adapter_digest).with_value(sequence.adapter_start);
    }
    keys.push_back(key.with_bytes(std::as_bytes(tokens)));
  }
  return keys[block];
}

}  // namespace

std::vector<Chunk> Scheduler::schedule() {
  std::vector<Chunk> chunks;
  for (int budget = limits_.max_num_batched_tokens; budget > 0;) {
    const std::size_t next = chunks.size();
    const bool is_ready = next < running_.size() ? grow(*running_[next]) : admit_next();
    if (!is_ready) break;
    chunks.push_back(take_chunk(*running_[next], budget));
    budget -= chunks.back().end - chunks.back().begin;
  }
  return chunks;
}

// Finds a running sequence its blocks, at the cost of younger ones. False if it had to yield
// itself.
bool Scheduler::grow(Sequence& sequence) {
  while (num_missing_blocks(sequence) > pool_.num_available()) {
    Sequence& youngest = *waiting_.emplace_front(std::move(running_.back()));
    running_.pop_back();
    release_blocks(youngest);
    ++num_preemptions_;
    if (&youngest == &sequence) return false;
  }
  while (num_missing_blocks(sequence) > 0) sequence.blocks.push_back(pool_.allocate());
  return true;
}

bool Scheduler::admit_next() {
  if (waiting_.empty() || num_running() >= limits_.max_num_seqs) return false;
  Sequence& sequence = *waiting_.front();
  if (!has_adapter_slot(sequence)) return false;

  std::vector<BlockId> cached = find_cached_prefix(sequence);
  const auto num_shared =
      std::ranges::count_if(cached, [&](BlockId id) { return pool_.is_held(id); });
  // With a spare block for each sequence, nobody is preempted again for a block's worth of steps.
  const int num_spare = running_.empty() ? 0 : num_running() + 1;
  if (num_missing_blocks(sequence) - num_shared + num_spare > pool_.num_available()) return false;

  for (const BlockId id : cached) pool_.retain(id);
  sequence.blocks = std::move(cached);
  sequence.num_computed = static_cast<int>(sequence.blocks.size()) * kBlockSize;
  if (!sequence.has_run) sequence.num_cached_tokens = sequence.num_computed;
  sequence.has_run = true;
  running_.push_back(std::move(waiting_.front()));
  waiting_.pop_front();
  return grow(sequence);
}

bool Scheduler::has_adapter_slot(const Sequence& sequence) const {
  if (!limits_.max_loras || sequence.adapter == nullptr) return true;
  std::set<const LoraAdapter*> adapters = {sequence.adapter.get()};
  for (const auto& running : running_) adapters.insert(running->adapter.get());
  adapters.erase(nullptr);
  return static_cast<int>(adapters.size()) <= *limits_.max_loras;
}

std::vector<BlockId> Scheduler::find_cached_prefix(Sequence& sequence) const {
  std::vector<BlockId> blocks;
  const std::size_t most =
      limits_.enable_prefix_caching ? sequence.first_wanted_index() / kBlockSize : 0;
  while (blocks.size() < most) {
    const auto id = pool_.find(block_key(sequence, blocks.size()));
    if (!id) break;
    blocks.push_back(*id);
  }
  return blocks;
}

Chunk Scheduler::take_chunk(Sequence& sequence, int token_budget) {
  const int begin = sequence.num_computed;
  sequence.num_computed += std::min(token_budget, sequence.num_tokens() - begin);
  // Published before they are computed, so that requests that arrive together share their prefix:
  // a step writes all of a layer's keys before it reads any.
  if (limits_.enable_prefix_caching) {
    for (int block = begin / kBlockSize; block < sequence.num_computed / kBlockSize; ++block) {
      pool_.publish(sequence.blocks[block], block_key(sequence, block));
    }
  }
  return {&sequence, begin, sequence.num_computed};
}

void Scheduler::release_blocks(Sequence& sequence) {
  // Last first, so that the cache gives up the end of a prefix before its start.
  for (; !sequence.blocks.empty(); sequence.blocks.pop_back())
    pool_.release(sequence.blocks.back());
  sequence.num_computed = 0;
}

std::unique_ptr<Sequence> Scheduler::remove(RequestId id) {
  for (auto* queue : {&running_, &waiting_}) {
    const auto found = std::ranges::find_if(*queue, [&](const auto& s) { return s->id == id; });
    if (found == queue->end()) continue;
    std::unique_ptr<Sequence> sequence = std::move(*found);
    queue->erase(found);
    release_blocks(*sequence);
    return sequence;
  }
  return nullptr;
}

void Scheduler::distrust(const Sequence& sequence) {
  for (const BlockId id : sequence.blocks) pool_.unpublish(id);
}

std::vector<RequestId> Scheduler::ids() const {
  std::vector<RequestId> all;
  for (const auto* queue : {&running_, &waiting_}) {
    for (const auto& sequence : *queue) all.push_back(sequence->id);
  }
  return all;
}

}  // namespace graft
