#include "backend/cuda/stream.h"

#include <algorithm>
#include <utility>

namespace graft::cuda {
namespace {

constexpr std::size_t kArenaAlignment = 128;
constexpr std::size_t kArenaChunkBytes = std::size_t{32} << 20;
// The host may run this many submissions ahead before it waits for the GPU: two steps, each
// followed by the vision tower's work on an image tile.
constexpr std::size_t kMaxInFlight = 4;
constexpr int kFirstDriverWithOverlapInGraphs = 12030;

}  // namespace

Stream::Stream(std::shared_ptr<Device> device, bool may_overlap)
    : device_(std::move(device)),
      may_overlap_(may_overlap && driver().version >= kFirstDriverWithOverlapInGraphs),
      table_(device_->allocate(Staging::kTableBytes)),
      results_(device_->allocate_zeros(Staging::kResultBytes)),
      counters_(device_->allocate_zeros(kNumCounters * sizeof(int))),
      token_slots_(device_->allocate_zeros(kNumTokenSlots * sizeof(TokenId))),
      arena_(make_arena(kArenaChunkBytes)),
      launcher_(*device_) {}

Stream::~Stream() {
  discard();
  const Device::Current current(*device_);
  driver().cuStreamSynchronize(device_->compute_stream());  // copies may still use pinned memory
}

Arena Stream::make_arena(std::size_t least_chunk_bytes) const {
  const auto source = [device = device_, least_chunk_bytes](std::size_t size_bytes) {
    const DeviceBuffer chunk = device->allocate(std::max(size_bytes, least_chunk_bytes));
    return Arena::Chunk{chunk.shared(), chunk.size_bytes()};
  };
  return {source, kArenaAlignment};
}

std::size_t Stream::reserve_arena(const std::function<void()>& step) {
  submit();
  // No launch of a dry run reaches the GPU, so its tensors need addresses but no memory.
  const auto unbacked = [](std::size_t /*size_bytes*/) {
    constexpr std::size_t kSize = std::size_t{1} << 46;
    return Arena::Chunk{{std::shared_ptr<void>(), reinterpret_cast<std::byte*>(kSize)}, kSize};
  };
  const auto end_dry_run = [&] {
    discard();
    is_dry_run_ = false;
    return std::exchange(arena_, make_arena(kArenaChunkBytes)).peak_bytes();
  };
  arena_ = Arena(unbacked, kArenaAlignment);
  is_dry_run_ = true;
  try {
    step();
  } catch (...) {
    end_dry_run();
    throw;
  }
  // Add headroom for small steps, which use split-K and split-KV and so need partial results.
  const std::size_t size_bytes = end_dry_run() + kArenaChunkBytes;
  const Arena::Scope scope(arena_);
  arena_.allocate_bytes(size_bytes);
  return size_bytes;
}

Staging& Stream::open() {
  if (!open_) {
    open_ = find_free_staging();
    device_->hold_frees();
  }
  return *open_;
}

std::shared_ptr<Staging> Stream::find_free_staging() {
  // A Staging with another owner is held by a Result, which may still be read.
  const auto oldest = std::ranges::find_if(
      submitted_, [](const std::shared_ptr<Staging>& each) { return each.use_count() == 1; });
  if (oldest == submitted_.end() || (!(*oldest)->is_done() && submitted_.size() < kMaxInFlight)) {
    return std::make_shared<Staging>(device_, table_, results_);
  }
  std::shared_ptr<Staging> staging = *oldest;
  wait_for(*staging);
  submitted_.erase(oldest);
  staging->reopen();
  return staging;
}

Stream::Kernel Stream::load_kernel(std::string_view name) const {
  Kernel kernel{device_->find_kernel(std::string(name))};
  // Only code that was compiled for compute_90 has the instruction that waits.
  int target = 0;
  const Device::Current current(*device_);
  check(driver().cuFuncGetAttribute(&target, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel.function),
        "loading a kernel");
  kernel.can_overlap = may_overlap_ && target >= 90;
  return kernel;
}

void Stream::append(std::string_view name, const LaunchShape& shape,
                    std::span<const std::byte> args, Start start) {
  if (shape.blocks.x == 0 || shape.blocks.y == 0 || shape.blocks.z == 0) return;
  auto found = kernels_.find(name);
  if (found == kernels_.end()) found = kernels_.emplace(name, load_kernel(name)).first;
  Kernel& kernel = found->second;
  if (shape.shared_bytes > kernel.shared_bytes) {
    const Device::Current current(*device_);
    check(driver().cuFuncSetAttribute(
              kernel.function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shape.shared_bytes),
          "giving a kernel shared memory");
    kernel.shared_bytes = shape.shared_bytes;
  }
  open();
  list_.append(kernel.function, shape, args,
               start == Start::kEarly && kernel.can_overlap && tuning.overlaps);
}

bool Stream::may_fuse_with(std::string_view name) const {
  const auto found = kernels_.find(name);
  return tuning.fuses && found != kernels_.end() && !list_.launches().empty() &&
         list_.launches().back().kernel == found->second.function;
}

void Stream::submit() {
  if (!open_) return;
  if (is_dry_run_) return discard();
  const Device::Current current(*device_);
  open_->send();
  launcher_.run(list_, tuning.uses_graphs);
  open_->fetch();
  submitted_.push_back(std::move(open_));
  list_.clear();
  ++num_submissions_;
  device_->release_frees();
}

void Stream::discard() {
  if (!open_) return;
  open_->mark_done();
  submitted_.push_front(std::move(open_));
  list_.clear();
  ++num_submissions_;
  device_->release_frees();
}

void Stream::wait_for(Staging& staging) {
  if (!staging.is_submitted()) submit();
  if (staging.is_done()) return;
  staging.wait();
  for (const auto& earlier : submitted_) {
    if (earlier.get() == &staging) break;
    earlier->mark_done();
  }
}

}  // namespace graft::cuda
