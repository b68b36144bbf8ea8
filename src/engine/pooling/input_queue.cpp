#include "engine/pooling/input_queue.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

namespace graft {

// Sequence::arrival_order holds an input's round.
bool InputQueue::InOrder::operator()(const Sequence* a, const Sequence* b) const {
  return std::tie(a->priority, a->arrival_order, a->id) <
         std::tie(b->priority, b->arrival_order, b->id);
}

void InputQueue::add(std::unique_ptr<Sequence> input) {
  if (std::exchange(submission_id_, input->submission_id) != input->submission_id)
    submitted_tokens_ = 0;
  input->arrival_order = round_ + 1 + submitted_tokens_ / limits_.max_num_batched_tokens;
  submitted_tokens_ += input->num_tokens();
  all_.insert(input.get());
  by_adapter_[input->adapter.get()].insert(input.get());
  const RequestId id = input->id;
  by_id_.emplace(id, std::move(input));
}

bool InputQueue::fits(const Sequence& input, const Batch& batch) const {
  if (batch.num_inputs == 0) return true;
  const LoraAdapter* adapter = input.adapter.get();
  const bool has_slot = adapter == nullptr || !limits_.max_loras ||
                        batch.adapters.contains(adapter) ||
                        std::ssize(batch.adapters) < *limits_.max_loras;
  return has_slot && input.num_tokens() <= limits_.max_num_batched_tokens - batch.num_tokens;
}

// Counts into `batch` the first inputs of `line` that fit, and returns their ids.
std::vector<RequestId> InputQueue::choose(const Line& line, std::int64_t last_priority,
                                          Batch& batch) const {
  constexpr int kMostPassedOver = 32;
  std::vector<RequestId> ids;
  for (int num_passed = 0; const Sequence* input : line) {
    if (batch.num_inputs == limits_.max_num_seqs || input->priority > last_priority) break;
    if (!fits(*input, batch)) {
      if (++num_passed == kMostPassedOver) break;
      continue;
    }
    ids.push_back(input->id);
    ++batch.num_inputs;
    batch.num_tokens += input->num_tokens();
    if (input->adapter) batch.adapters.insert(input->adapter.get());
  }
  return ids;
}

InputQueue::Inputs InputQueue::take_step() {
  if (all_.empty()) return {};
  const Sequence& first = **all_.begin();
  round_ = std::max(round_, first.arrival_order);
  Batch batch;
  Inputs inputs;
  const auto take = [&](const Line& line, std::int64_t last_priority) {
    for (const RequestId id : choose(line, last_priority, batch)) inputs.push_back(remove(id));
  };
  take(by_adapter_.at(first.adapter.get()), first.priority);
  take(all_, std::numeric_limits<std::int64_t>::max());
  return inputs;
}

std::unique_ptr<Sequence> InputQueue::remove(RequestId id) {
  auto entry = by_id_.extract(id);
  if (entry.empty()) return nullptr;
  std::unique_ptr<Sequence> input = std::move(entry.mapped());
  all_.erase(input.get());
  const auto line = by_adapter_.find(input->adapter.get());
  line->second.erase(input.get());
  if (line->second.empty()) by_adapter_.erase(line);
  return input;
}

InputQueue::Inputs InputQueue::take_all() {
  Inputs inputs;
  while (!all_.empty()) inputs.push_back(remove((*all_.begin())->id));
  return inputs;
}

}  // namespace graft
