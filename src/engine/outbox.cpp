#include "engine/outbox.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <iterator>
#include <system_error>

namespace graft {
namespace {

void join(Output& earlier, Output later) {
  earlier.request_id = later.request_id;
  std::ranges::move(later.token_ids, std::back_inserter(earlier.token_ids));
  std::ranges::move(later.logprobs, std::back_inserter(earlier.logprobs));
  std::ranges::move(later.prompt_logprobs, std::back_inserter(earlier.prompt_logprobs));
  earlier.num_cached_tokens = later.num_cached_tokens;
  earlier.finish_reason = later.finish_reason;
  earlier.error = std::move(later.error);
  earlier.label_logits = std::move(later.label_logits);
  earlier.values = std::move(later.values);
  earlier.num_values_per_row = later.num_values_per_row;
  earlier.queued_seconds = later.queued_seconds;
  earlier.no_token_allowed = later.no_token_allowed;
}

}  // namespace

Outbox::Outbox() : event_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (event_fd_ < 0) throw std::system_error(errno, std::generic_category(), "eventfd");
}

Outbox::~Outbox() { close(event_fd_); }

void Outbox::post(std::vector<Output> outputs) {
  if (outputs.empty()) return;
  const std::lock_guard lock(mutex_);
  const bool was_readable = !open_.empty();
  for (Output& output : outputs) {
    const RequestId id = output.request_id;
    join(reserved_.contains(id) ? reserved_[id] : open_[id], std::move(output));
  }
  if (!was_readable && !open_.empty()) eventfd_write(event_fd_, 1);
  posted_.notify_all();
}

std::vector<Output> Outbox::take(std::chrono::milliseconds timeout) {
  std::unique_lock lock(mutex_);
  // The clock's arithmetic would overflow on a timeout that means "for ever".
  timeout = std::min<std::chrono::milliseconds>(timeout, std::chrono::years(1));
  if (timeout.count() > 0) posted_.wait_for(lock, timeout, [&] { return !open_.empty(); });
  std::vector<Output> outputs;
  outputs.reserve(open_.size());
  for (auto& [id, output] : open_) outputs.push_back(std::move(output));
  open_.clear();
  eventfd_t count = 0;
  eventfd_read(event_fd_, &count);
  return outputs;
}

void Outbox::reserve(std::span<const RequestId> ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : ids) reserved_.try_emplace(id);
}

void Outbox::cancel(std::span<const RequestId> reserved_ids) {
  const std::lock_guard lock(mutex_);
  for (const RequestId id : reserved_ids) reserved_.erase(id);
}

Output Outbox::take_finished(RequestId id) {
  std::unique_lock lock(mutex_);
  posted_.wait(lock, [&] { return reserved_.at(id).finish_reason.has_value(); });
  return std::move(reserved_.extract(id).mapped());
}

}  // namespace graft
