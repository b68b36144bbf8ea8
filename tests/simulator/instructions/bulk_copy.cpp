// Hopper's mbarriers and bulk copies. A copy reads global memory when it is issued.
#include <algorithm>
#include <cstring>

#include "instructions/addressing.h"
#include "instructions/families.h"
#include "machine/global_memory.h"
#include "machine/tensor_map.h"

namespace graft::sim {
namespace {

constexpr uint32_t kBarrierBytes = 8;
constexpr uint32_t kUnitBytes = 16;

// Using an mbarrier counts as reading what its init wrote.
uint32_t use_barrier(Warp& warp, uint32_t address, int lane) {
  SharedMemory& shared = warp.block->shared;
  check_access("shared", address - kSharedBase, kBarrierBytes, shared.size_bytes(), lane);
  if (shared.checks_races()) shared.note_read<kBarrierBytes>(address, warp.index, lane);
  return address;
}

// Operands: the address and the count.
void init_mbarrier(Warp& warp, const Instruction& instruction, LaneMask active) {
  const Row addresses = locate_shared(warp, instruction, active, kBarrierBytes);
  SharedMemory& shared = warp.block->shared;
  for_each_lane(active, [&](int lane) {
    const uint64_t count = warp.operand(instruction, 1)[lane];
    const uint32_t address = addresses.lanes[lane];
    if (shared.checks_races()) shared.note_write<kBarrierBytes>(address, &count, warp.index, lane);
    warp.block->mbarriers.init(address, count);
  });
}

// Operands: the address and the bytes to expect.
void arrive_at_mbarrier(Warp& warp, const Instruction& instruction, LaneMask active) {
  const Row addresses = locate_shared(warp, instruction, active, kBarrierBytes);
  for_each_lane(active, [&](int lane) {
    warp.block->mbarriers.arrive(use_barrier(warp, addresses.lanes[lane], lane),
                                 warp.operand(instruction, 1)[lane]);
  });
}

// Operands: the result, the address and the parity. It never times out, so the result is true.
void wait_at_mbarrier(Warp& warp, const Instruction& instruction, LaneMask active) {
  const int lane = first_lane(active);
  const Row addresses = locate_shared(warp, instruction, active, kBarrierBytes);
  warp.barrier = {.instruction = &instruction,
                  .id = use_barrier(warp, addresses.lanes[lane], lane),
                  .parity = warp.operand(instruction, 2)[lane]};
  warp.set_predicate(instruction, 0, kAllLanes, active);
}

void decode_mbarrier(Decoder& decoder) {
  const int form = decoder.require_one_of({"init", "arrive", "try_wait", "inval"});
  decoder.require_one_of({"shared", "shared::cta"});
  decoder.take_type();
  if (form == 0) {
    decoder.emit_access(init_mbarrier, decoder.address(0, Space::kShared), {},
                        {decoder.source(1, kB32)});
  } else if (form == 1) {
    if (decoder.operand(0).text != "_") reject("an mbarrier's state is not simulated");
    const Reg bytes =
        decoder.take("expect_tx") ? decoder.source(2, kB32) : decoder.constant(0, kB32);
    decoder.emit_access(arrive_at_mbarrier, decoder.address(1, Space::kShared), {}, {bytes});
  } else if (form == 3) {
    decoder.operand(0);
  } else {
    decoder.require_one_of({"parity"});
    decoder
        .emit_access(wait_at_mbarrier, decoder.address(1, Space::kShared),
                     {decoder.destination(0, kPred)}, {decoder.source(2, kB32)})
        .flow = Flow::kBarrier;
  }
}

void read_global(Warp& warp, uint64_t address, uint32_t size_bytes, uint8_t* to, int lane) {
  if ((address | size_bytes) % kUnitBytes != 0) {
    throw Fault(CUDA_ERROR_MISALIGNED_ADDRESS, "a bulk copy is not in units of 16 bytes", lane);
  }
  std::memcpy(to, global_bytes(address, size_bytes, warp.block->device, lane), size_bytes);
  const GlobalRaces* races = warp.block->global_races;
  if (races == nullptr) return;
  races->check_read(address, size_bytes, true, lane);
  if (warp.is_early) races->check_early_read(address, size_bytes, lane);
}

// The first two operands of a copy are its destination and its mbarrier.
void start_bulk_copy(Warp& warp, const Instruction& instruction, int lane,
                     std::vector<uint8_t> bytes, uint32_t alignment) {
  Block& block = *warp.block;
  const uint32_t to = warp.operand(instruction, 0)[lane];
  const uint64_t last = to - kSharedBase + bytes.size() - alignment;
  for (const uint64_t offset : {uint64_t{to} - kSharedBase, last}) {
    check_access("shared", offset, alignment, block.shared.size_bytes(), lane);
  }
  if (block.profile != nullptr) {
    block.counts_of(instruction).load_bytes += bytes.size();
    block.counts_of(instruction).load_sectors += bytes.size() / 32;
  }
  block.mbarriers.start_copy(use_barrier(warp, warp.operand(instruction, 1)[lane], lane), to,
                             std::move(bytes), block.shared);
}

// Further operands: the source and the size.
void copy_range(Warp& warp, const Instruction& instruction, LaneMask active) {
  for_each_lane(active, [&](int lane) {
    std::vector<uint8_t> bytes(warp.operand(instruction, 3)[lane]);
    read_global(warp, warp.operand<uint64_t>(instruction, 2)[lane], bytes.size(), bytes.data(),
                lane);
    start_bulk_copy(warp, instruction, lane, std::move(bytes), kUnitBytes);
  });
}

TensorMap read_tensor_map(const Block& block, uint64_t generic_address, int lane) {
  const uint64_t offset = generic_address - generic_window(Space::kParam);
  check_access("parameter", offset, 64, block.parameters.size(), lane);
  TensorMap map;
  std::memcpy(&map, &block.parameters[offset], sizeof map);
  if (map.magic == TensorMap::kMagic) return map;
  throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the driver has not encoded this tensor map", lane);
}

// Further operands: the map, which must be a kernel parameter, and the box's first column and row.
void copy_box(Warp& warp, const Instruction& instruction, LaneMask active) {
  constexpr uint32_t kRowBytes = 2 * TensorMap::kBoxCols;
  constexpr uint32_t kUnits = kRowBytes / kUnitBytes;
  for_each_lane(active, [&](int lane) {
    const TensorMap map =
        read_tensor_map(*warp.block, warp.operand<uint64_t>(instruction, 2)[lane], lane);
    const uint64_t col = warp.operand(instruction, 3)[lane];
    const uint64_t first_row = warp.operand(instruction, 4)[lane];
    std::vector<uint8_t> bytes(size_t{map.box_rows} * kRowBytes);
    for (uint64_t row = 0; row < map.box_rows && first_row + row < map.rows && col < map.cols;
         ++row) {
      uint8_t values[kRowBytes] = {};
      read_global(warp, map.address + (first_row + row) * map.row_bytes + 2 * col,
                  std::min<uint64_t>(kRowBytes, 2 * (map.cols - col)), values, lane);
      for (uint64_t unit = 0; unit < kUnits; ++unit) {
        std::memcpy(&bytes[row * kRowBytes + (unit ^ row % kUnits) * kUnitBytes],
                    &values[unit * kUnitBytes], kUnitBytes);
      }
    }
    start_bulk_copy(warp, instruction, lane, std::move(bytes), kUnits * kRowBytes);
  });
}

Reg address_register(Decoder& decoder, size_t index, Space space) {
  const Address address = decoder.address(index, space);
  if (address.offset != 0) reject("unknown form: a bulk copy's addresses must be registers");
  return address.base;
}

void decode_bulk_transfer(Decoder& decoder) {
  decoder.require_one_of({"global"});
  decoder.require_one_of({"shared::cluster"});
  decoder.require_one_of({"mbarrier::complete_tx::bytes"});
  const Reg to = address_register(decoder, 0, Space::kShared);
  const Reg from = address_register(decoder, 1, Space::kGlobal);
  if (!decoder.take("tensor")) {
    decoder.emit(copy_range, {},
                 {to, address_register(decoder, 3, Space::kShared), from, decoder.source(2, kB32)});
    return;
  }
  decoder.require_one_of({"2d"});
  const std::vector<Operand>& corner = decoder.operand(1).items;
  if (corner.size() != 2) reject("a matrix needs two coordinates");
  decoder.emit(copy_box, {},
               {to, address_register(decoder, 2, Space::kShared), from,
                decoder.source(corner[0], kB32), decoder.source(corner[1], kB32)});
}

}  // namespace

bool decode_bulk_copy(Decoder& decoder) {
  if (decoder.name() == "mbarrier") {
    decode_mbarrier(decoder);
  } else if (decoder.name() == "cp" && decoder.take("bulk")) {
    decoder.require_one_of({"async"});
    decode_bulk_transfer(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
