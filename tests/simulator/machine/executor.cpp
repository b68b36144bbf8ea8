#include "machine/executor.h"

#include <algorithm>
#include <numeric>

#include "fault.h"
#include "machine/interpreter.h"
#include "settings.h"

namespace graft::sim {
namespace {

void fill(Warp& warp, const Program::Slot& slot) {
  if (slot.width == Width::k64) {
    std::fill_n(warp.at<uint64_t>(slot.offset), kWarpSize, slot.value);
  } else {
    std::fill_n(warp.at<uint32_t>(slot.offset), slot.width == Width::k32 ? kWarpSize : 1,
                static_cast<uint32_t>(slot.value));
  }
}

// Hands the result of a bar.red to one of the warps that took part.
void deliver_reduction(Warp& warp, uint32_t num_votes, uint32_t num_threads) {
  const BarrierWait& barrier = warp.barrier;
  if (barrier.reduction == BarrierWait::kCount) {
    std::fill_n(warp.operand(*barrier.instruction, 0), kWarpSize, num_votes);
  } else if (barrier.reduction != BarrierWait::kNone) {
    const bool holds =
        barrier.reduction == BarrierWait::kAll ? num_votes == num_threads : num_votes > 0;
    warp.set_predicate(*barrier.instruction, 0, holds ? kAllLanes : 0, warp.alive);
  }
}

}  // namespace

Executor::Executor(const Program& program, int device, GlobalRaces& global_races)
    : program_(program), global_races_(global_races) {
  block_.program = &program;
  block_.device = device;
  if (settings().check_races) block_.global_races = &global_races;
}

void Executor::run(Launch launch, Counts* profile, std::mt19937_64& random) {
  block_.profile = profile;
  block_.parameters = launch.parameters;
  block_.grid_size = launch.grid_size;
  block_.size = launch.block_size;
  block_.overlaps = launch.overlaps;
  block_.dynamic_shared_bytes = launch.dynamic_shared_bytes;
  const uint32_t num_threads = block_.size[0] * block_.size[1] * block_.size[2];
  prepare_warps(num_threads);
  global_races_.begin_launch(block_.device, launch.overlaps);

  std::vector<uint64_t> blocks(uint64_t{launch.grid_size[0]} * launch.grid_size[1] *
                               launch.grid_size[2]);
  std::iota(blocks.begin(), blocks.end(), 0);
  if (settings().seed != 0) std::shuffle(blocks.begin(), blocks.end(), random);
  bool has_waited = !launch.overlaps;
  for (const uint64_t index : blocks) {
    block_.index = unflatten(index, launch.grid_size);
    run_block(num_threads, random);
    has_waited = has_waited || !std::ranges::all_of(order_, &Warp::is_early);
  }
  if (has_waited) return;
  throw Fault(CUDA_ERROR_LAUNCH_FAILED,
              concat("kernel ", program_.name, ": no warp runs griddepcontrol.wait, so a later ",
                     "launch could overtake an earlier one"));
}

void Executor::prepare_warps(uint32_t num_threads) {
  const size_t num_warps = round_up(num_threads, kWarpSize) / kWarpSize;
  while (warps_.size() < num_warps) {
    Warp& warp = warps_.emplace_back();
    warp.block = &block_;
    warp.index = static_cast<int>(warps_.size() - 1);
    warp.registers.resize(round_up(program_.register_bytes, sizeof(Row)) / sizeof(Row));
    std::memset(warp.registers.data(), 0xFF, program_.register_bytes);
    for (const Program::Slot& constant : program_.constants) fill(warp, constant);
  }
  order_.clear();
  for (Warp& warp : std::span(warps_).first(num_warps)) {
    order_.push_back(&warp);
    if (indexed_size_ == block_.size) continue;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const Dim3 thread = unflatten(warp.index * kWarpSize + lane, block_.size);
      for (int axis = 0; axis < 3; ++axis) warp.thread_index[axis].lanes[lane] = thread[axis];
    }
  }
  indexed_size_ = block_.size;
}

void Executor::start_warp(Warp& warp, uint32_t num_threads) const {
  const uint32_t num_lanes = num_threads - warp.index * kWarpSize;
  warp.alive = num_lanes >= kWarpSize ? kAllLanes : (1U << num_lanes) - 1;
  warp.paths.assign(1, {0, warp.alive, false});
  warp.barrier = {};
  warp.num_branches = 0;
  warp.local.assign(program_.local_bytes * kWarpSize, 0xFF);
  warp.copies.clear();
  warp.products.clear();
  warp.product_fragments.clear();
  warp.products_fenced = false;
  warp.is_early = block_.overlaps;
  for (const Program::Slot& slot : program_.poisoned) fill(warp, slot);
}

void Executor::run_block(uint32_t num_threads, std::mt19937_64& random) {
  block_.shared.reset(block_.dynamic_shared_bytes == 0
                          ? program_.static_shared_bytes
                          : program_.dynamic_shared_offset + block_.dynamic_shared_bytes,
                      settings().check_races);
  block_.mbarriers = {};
  global_races_.begin_block();
  for (Warp* warp : order_) start_warp(*warp, num_threads);
  const auto is_waiting = [](const Warp* warp) { return warp->barrier.instruction != nullptr; };
  while (true) {
    if (settings().seed != 0) std::shuffle(order_.begin(), order_.end(), random);
    for (Warp* warp : order_) {
      if (is_waiting(warp) || warp->alive == 0) continue;
      global_races_.begin_span(warp->index);
      run_warp(*warp);
      block_.shared.note_warp_barrier();
    }
    const auto waiting = std::ranges::find_if(order_, is_waiting);
    if (waiting == order_.end()) return block_.mbarriers.check_idle(program_.name);
    if (std::ranges::none_of(order_,
                             [&](Warp* warp) { return is_waiting(warp) && release(*warp); })) {
      throw located(Fault(CUDA_ERROR_LAUNCH_FAILED, "deadlock: not all threads reach this barrier"),
                    **waiting, *(*waiting)->barrier.instruction);
    }
  }
}

// Only one warp leaves an mbarrier at a time, so that some warps get far ahead of others.
bool Executor::release(Warp& warp) {
  const BarrierWait barrier = warp.barrier;
  if (!barrier.parity) return release_barrier(barrier);
  if (!block_.mbarriers.has_ended(barrier.id, *barrier.parity, block_.shared)) return false;
  warp.barrier = {};
  return true;
}

// Lets the warps at a barrier go on, if all have arrived. Warps that have exited count as arrived.
bool Executor::release_barrier(const BarrierWait& barrier) {
  uint32_t arrived = 0;
  uint32_t alive = 0;
  uint32_t num_threads = 0;
  uint32_t num_votes = 0;
  for (const Warp* warp : order_) {
    if (warp->alive != 0) alive |= 1U << warp->index;
    if (warp->barrier.instruction == nullptr || warp->barrier.id != barrier.id) continue;
    if (barrier.num_threads == 0 && warp->barrier.instruction != barrier.instruction &&
        !settings().foreign_kernels) {
      throw located(Fault(CUDA_ERROR_LAUNCH_FAILED, "warps wait at different __syncthreads()"),
                    *warp, *warp->barrier.instruction);
    }
    arrived |= 1U << warp->index;
    num_threads += std::popcount(warp->alive);
    num_votes += std::popcount(warp->barrier.votes);
  }
  const uint32_t num_arrived = std::popcount(arrived) * kWarpSize;
  if (barrier.num_threads == 0 ? arrived != alive : num_arrived != barrier.num_threads)
    return false;

  for (Warp* warp : order_) {
    if (!has_lane(arrived, warp->index)) continue;
    deliver_reduction(*warp, num_votes, num_threads);
    warp->barrier = {};
  }
  global_races_.note_barrier();
  if (arrived == alive) {
    block_.shared.note_barrier();
  } else {
    block_.shared.note_barrier(arrived);
  }
  return true;
}

}  // namespace graft::sim
