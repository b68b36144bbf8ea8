#include "backend/cuda/staging.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/arithmetic.h"

namespace graft::cuda {
namespace {

constexpr std::size_t kAlignment = 16;

Staged at(const Mirror& mirror, std::size_t offset) {
  return {mirror.host.get() + offset, mirror.device.as() + offset};
}

void copy_to_device(Staged bytes, std::size_t size_bytes, CUstream stream) {
  if (size_bytes == 0) return;
  check(driver().cuMemcpyHtoDAsync(address_of(bytes.device), bytes.host, size_bytes, stream),
        "starting a step");
}

void copy_to_host(Staged bytes, std::size_t size_bytes, CUstream stream) {
  if (size_bytes == 0) return;
  check(driver().cuMemcpyDtoHAsync(bytes.host, address_of(bytes.device), size_bytes, stream),
        "starting a step");
}

}  // namespace

Staging::Staging(std::shared_ptr<Device> device, DeviceBuffer table, DeviceBuffer results)
    : device_(std::move(device)),
      table_{pin(kTableBytes), std::move(table)},
      results_{pin(kResultBytes), std::move(results)} {
  const Device::Current current(*device_);
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "making an event");
  finished_.reset(event, [owner = device_](CUevent made) {
    const Device::Current again(*owner);
    driver().cuEventDestroy(made);
  });
}

std::shared_ptr<std::byte> Staging::pin(std::size_t size_bytes) const {
  const Device::Current current(*device_);
  void* memory = nullptr;
  const CUresult result = driver().cuMemHostAlloc(&memory, size_bytes, 0);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw std::bad_alloc();
  check(result, "pinning host memory");
  return {static_cast<std::byte*>(memory), [owner = device_](std::byte* pinned) {
            const Device::Current again(*owner);
            driver().cuMemFreeHost(pinned);
          }};
}

Staged Staging::add_fixed(std::size_t size_bytes) {
  size_bytes = round_up(size_bytes, kAlignment);
  if (size_bytes > table_begin_) return add_variable(size_bytes);
  return at(table_, table_begin_ -= size_bytes);
}

Staged Staging::add_variable(std::size_t size_bytes) {
  size_bytes = round_up(size_bytes, kAlignment);
  if (table_end_ + size_bytes > kTableBytes) return overflow(size_bytes, false);
  return at(table_, std::exchange(table_end_, table_end_ + size_bytes));
}

Staged Staging::add_result(std::size_t size_bytes) {
  size_bytes = round_up(size_bytes, kAlignment);
  if (results_end_ + size_bytes > kResultBytes) return overflow(size_bytes, true);
  return at(results_, std::exchange(results_end_, results_end_ + size_bytes));
}

Staged Staging::overflow(std::size_t size_bytes, bool is_result) {
  const std::size_t size_class = std::bit_ceil(size_bytes);
  auto spare = std::ranges::find_if(pinned_, [&](const auto& block) {
    return block.first == size_class && block.second.use_count() == 1;
  });
  if (spare == pinned_.end()) spare = pinned_.emplace(spare, size_class, pin(size_class));
  overflows_.push_back({{spare->second, device_->allocate(size_bytes)}, is_result});
  return at(overflows_.back().mirror, 0);
}

void Staging::send() {
  CUstream stream = device_->compute_stream();
  copy_to_device(at(table_, table_begin_), table_end_ - table_begin_, stream);
  for (const auto& [mirror, is_result] : overflows_) {
    if (!is_result) copy_to_device(at(mirror, 0), mirror.device.size_bytes(), stream);
  }
}

void Staging::fetch() {
  CUstream stream = device_->compute_stream();
  copy_to_host(at(results_, 0), results_end_, stream);
  for (auto& [mirror, is_result] : overflows_) {
    if (is_result) copy_to_host(at(mirror, 0), mirror.device.size_bytes(), stream);
    mirror.device = {};
  }
  check(driver().cuEventRecord(finished_.get(), stream), "starting a step");
  state_ = State::kSubmitted;
}

void Staging::wait() {
  if (is_done()) return;
  const Device::Current current(*device_);
  check(driver().cuEventSynchronize(finished_.get()), "running a step");
  mark_done();
}

void Staging::reopen() {
  state_ = State::kOpen;
  table_begin_ = table_end_ = kFixedBytes;
  results_end_ = 0;
  overflows_.clear();
}

}  // namespace graft::cuda
