#include "cache/state_slots.h"

#include <algorithm>
#include <utility>

namespace graft {
namespace {

// A chat's next turn may drop the last few tokens of this one's prompt, such as an opened
// "<think>".
constexpr int kUnsettledTokens = 8;

}  // namespace

void StateSlots::begin_step() {
  for (auto* slots : {&being_written_, &being_read_}) {
    for (const BlockId slot : *slots) pool_.release(slot);
    slots->clear();
  }
}

void StateSlots::rule_out(std::span<const Digest> keys, std::vector<bool>& can_resume) const {
  for (std::size_t n = 1; n < can_resume.size(); ++n) {
    can_resume[n] = can_resume[n] && pool_.find(keys[n - 1]);
  }
}

bool StateSlots::has_room(std::span<const Digest> keys) const {
  if (keys.empty()) return pool_.num_available() >= 1;
  const BlockId snapshot = *pool_.find(keys.back());
  return std::ranges::count(being_written_, snapshot) == 0 &&
         pool_.num_available() >= (pool_.is_held(snapshot) ? 1 : 2);
}

StateHold StateSlots::resume(std::span<const Digest> keys, int num_shared_blocks, int num_tokens) {
  StateHold hold{.kept_snapshots = {num_shared_blocks, (num_tokens - kUnsettledTokens) / kBlockSize,
                                    (num_tokens - 1) / kBlockSize}};
  if (!keys.empty()) {
    hold.current = pool_.find(keys.back());
    pool_.retain(*hold.current);
  }
  hold.own = pool_.allocate();
  return hold;
}

void StateSlots::release(const StateHold& hold) {
  if (hold.current && hold.current != hold.own) pool_.release(*hold.current);
  pool_.release(hold.own);
  for (const BlockId slot : hold.in_draft) pool_.release(slot);
}

StateSpan StateSlots::advance(StateHold& hold, std::span<const Digest> keys, int begin, int end) {
  StateSpan span{.num_tokens = end - begin, .from = hold.current, .to = hold.own};
  if (hold.current && hold.current != hold.own) being_read_.push_back(*hold.current);
  hold.current = hold.own;

  const int last = std::min(end / kBlockSize, static_cast<int>(keys.size()));
  for (int n = begin / kBlockSize + 1; n <= last; ++n) {
    const bool is_kept = std::ranges::count(hold.kept_snapshots, n) > 0;
    if ((!is_kept && n < last) || pool_.find(keys[n - 1])) continue;
    if (hold.trailing) pool_.unpublish(*hold.trailing);
    hold.trailing.reset();
    if (pool_.num_available() == 0) break;
    const BlockId slot = being_written_.emplace_back(pool_.allocate());
    pool_.publish(slot, keys[n - 1]);
    span.snapshots.push_back({n * kBlockSize - begin, slot});
    if (!is_kept) hold.trailing = keys[n - 1];
  }
  return span;
}

void StateSlots::add_pending_snapshot(StateHold& hold, StateSpan& span) {
  if (pool_.num_available() == 0) return;
  hold.pending_snapshot = being_written_.emplace_back(pool_.allocate());
  span.snapshots.push_back({span.num_tokens, *hold.pending_snapshot});
}

void StateSlots::publish_snapshot(StateHold& hold, const Digest& key) {
  const std::optional<BlockId> slot = std::exchange(hold.pending_snapshot, std::nullopt);
  if (!slot || pool_.find(key)) return;
  if (hold.trailing) pool_.unpublish(*hold.trailing);
  hold.trailing = key;
  pool_.publish(*slot, key);
}

void StateSlots::add_draft(StateHold& hold, int count, StateSpan& span) {
  for (int i = 0; i < count; ++i) {
    span.snapshots.push_back({span.num_tokens++, hold.in_draft.emplace_back(pool_.allocate())});
  }
}

void StateSlots::settle(StateHold& hold, std::span<const Digest> keys, int begin, int end) {
  std::vector<BlockId> slots = std::exchange(hold.in_draft, {});
  slots.push_back(hold.own);
  hold.current = hold.own = slots[end - begin];

  const int n = std::min(end / kBlockSize, static_cast<int>(keys.size()));
  if (n * kBlockSize > begin && !pool_.find(keys[n - 1])) {
    if (hold.trailing) pool_.unpublish(*hold.trailing);
    hold.trailing = keys[n - 1];
    pool_.publish(slots[n * kBlockSize - begin], keys[n - 1]);
    if (n * kBlockSize == end) hold.own = slots.front();  // snapshots are immutable
  }
  for (const BlockId slot : slots) {
    if (slot != hold.own && slot != hold.current) pool_.release(slot);
  }
}

}  // namespace graft
