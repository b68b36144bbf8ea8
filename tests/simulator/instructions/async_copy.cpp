// cp.async. A copy happens as late as it may: when its lane waits for its group.
#include <cstring>

#include "instructions/addressing.h"
#include "instructions/families.h"
#include "instructions/lanewise.h"
#include "settings.h"

namespace graft::sim {
namespace {

// Operands: the shared address, the global address, its offset, and the bytes to read from it.
template <uint32_t kBytes>
void start_copy(Warp& warp, const Instruction& instruction, LaneMask active) {
  const Row to = locate_shared(warp, instruction, active, kBytes);
  const uint32_t* valid_bytes = warp.operand(instruction, 3);
  if (const LaneMask wrong =
          active & lanes_where([&](int lane) { return valid_bytes[lane] > kBytes; })) {
    throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the source is larger than the copy",
                first_lane(wrong));
  }
  PendingCopy& copy = warp.copies.emplace_back();
  copy.lanes = active;
  copy.size_bytes = kBytes;
  std::memcpy(copy.to, to.lanes, sizeof copy.to);
  std::memcpy(copy.valid_bytes, valid_bytes, sizeof copy.valid_bytes);
  std::memcpy(copy.group, warp.copy_groups.lanes, sizeof copy.group);
  if (const LaneMask reading =
          active & lanes_where([&](int lane) { return valid_bytes[lane] > 0; })) {
    locate_global(warp, instruction, reading, warp.operand<uint64_t>(instruction, 1),
                  *warp.operand<int64_t>(instruction, 2), kBytes, Access::kLoad, copy.from,
                  valid_bytes);
    for_each_lane(reading, [&](int lane) { __builtin_prefetch(copy.from[lane]); });
  }
  SharedMemory& shared = warp.block->shared;
  if (!shared.checks_races()) return;
  for_each_lane(active, [&](int lane) {
    shared.note_copy_started<kBytes>(to.lanes[lane], warp.index, lane);
  });
}

template <uint32_t kBytes>
void land(Warp& warp, const PendingCopy& copy, LaneMask lanes) {
  SharedMemory& shared = warp.block->shared;
  // The PTX manual asks for a proxy fence between cp.async and wgmma, but Triton emits none.
  const bool needs_fence = !settings().foreign_kernels;
  for_each_lane(lanes, [&](int lane) {
    uint8_t* to = shared.at(copy.to[lane]);
    if (copy.valid_bytes[lane] == kBytes) {
      std::memcpy(to, copy.from[lane], kBytes);
    } else {
      std::memset(to, 0, kBytes);
      if (copy.valid_bytes[lane] > 0) std::memcpy(to, copy.from[lane], copy.valid_bytes[lane]);
    }
    if (shared.checks_races())
      shared.note_copy_landed<kBytes>(copy.to[lane], warp.index, lane, needs_fence);
  });
}

void commit_group(Warp& warp, const Instruction&, LaneMask active) {
  uint32_t* groups = warp.copy_groups.lanes;
  write_lanes(groups, active, [&](int lane) { return groups[lane] + 1; });
}

// The mode is the number of committed groups that may stay in flight.
void wait_group(Warp& warp, const Instruction& instruction, LaneMask active) {
  const uint32_t* committed = warp.copy_groups.lanes;
  const uint32_t num_left = instruction.mode;
  for (PendingCopy& copy : warp.copies) {
    const LaneMask due = copy.lanes & active & lanes_where([&](int lane) {
                           return committed[lane] - copy.group[lane] > num_left;
                         });
    (copy.size_bytes == 16 ? land<16> : copy.size_bytes == 8 ? land<8> : land<4>)(warp, copy, due);
    copy.lanes &= ~due;
  }
  std::erase_if(warp.copies, [](const PendingCopy& copy) { return copy.lanes == 0; });
}

void decode_copy(Decoder& decoder) {
  decoder.require_one_of({"ca", "cg"});
  decoder.require_one_of({"shared", "shared::cta"});
  decoder.require_one_of({"global"});
  size_t num_operands = decoder.num_operands();
  if (decoder.take("L2::cache_hint")) decoder.operand(--num_operands);
  decoder.take_starting_with("L2::");
  const uint32_t size_bytes = decoder.literal(2);
  const Address from = decoder.address(1, Space::kGlobal);
  Reg valid_bytes = decoder.constant(size_bytes, kB32);
  if (num_operands > 3 && decoder.is_predicate(3)) {
    valid_bytes =
        decoder.compute(lanewise([](bool ignore, uint32_t all) { return ignore ? 0 : all; }), kB32,
                        {decoder.source(3, kPred), valid_bytes});
  } else if (num_operands > 3) {
    valid_bytes = decoder.source(3, kB32);
  }
  const Handler handler = size_bytes == 16  ? start_copy<16>
                          : size_bytes == 8 ? start_copy<8>
                          : size_bytes == 4 ? start_copy<4>
                                            : Handler{};
  decoder.emit_access(handler, decoder.address(0, Space::kShared), {},
                      {from.base, decoder.constant(from.offset, kB64), valid_bytes});
}

}  // namespace

bool decode_async_copy(Decoder& decoder) {
  if (decoder.name() != "cp" || !decoder.take("async")) return false;
  if (decoder.take("commit_group")) {
    decoder.emit(commit_group, {}, {});
  } else if (decoder.take("wait_group")) {
    decoder.emit(wait_group, {}, {}, decoder.literal(0));
  } else if (decoder.take("wait_all")) {
    decoder.emit(commit_group, {}, {});
    decoder.emit(wait_group, {}, {}, 0);
  } else {
    decode_copy(decoder);
  }
  return true;
}

}  // namespace graft::sim
