// mma.sync, and the instructions that move its fragments.
#include <cstring>

#include "instructions/addressing.h"
#include "instructions/families.h"
#include "instructions/tensor_core.h"
#include "settings.h"

namespace graft::sim {
namespace {

// Operands: the registers of D, A, B and C. The mode is 1 for bfloat16.
template <int kNumSteps>
void multiply(Warp& warp, const Instruction& instruction, LaneMask) {
  Row* rows[8 + 3 * kNumSteps];
  for (int index = 0; index < std::ssize(rows); ++index) {
    rows[index] = warp.operand<Row>(instruction, index);
  }
  LeftTile(rows + 4, kNumSteps, instruction.mode != 0)
      .multiply(rows + 4 + 2 * kNumSteps, rows + 4 + 3 * kNumSteps, rows);
  if (settings().wrong_mma) spoil(*rows[0]);
  if (warp.block->profile != nullptr) ++warp.block->counts_of(instruction).mma;
}

void decode_product(Decoder& decoder) {
  const size_t num_steps = 1 + decoder.require_one_of({"m16n8k8", "m16n8k16"});
  decoder.require_one_of({"row"});
  decoder.require_one_of({"col"});
  const Type types[] = {decoder.take_type(), decoder.take_type(), decoder.take_type(),
                        decoder.take_type()};
  if (types[0] != kF32 || !types[1].is_half() || types[2] != types[1] || types[3] != kF32) {
    reject("unknown form: only 16-bit floats with float32 sums are simulated");
  }
  std::vector<Reg> written;
  std::vector<Reg> read;
  for (const Operand& item : decoder.items(0)) written.push_back(decoder.destination(item, kF32));
  for (size_t index = 1; index <= 3; ++index) {
    for (const Operand& item : decoder.items(index)) {
      read.push_back(decoder.source(item, index == 3 ? kF32 : kB32));
    }
  }
  if (written.size() != 4 || read.size() != 4 + 3 * num_steps) reject("wrong number of registers");
  decoder
      .emit(num_steps == 2 ? multiply<2> : multiply<1>, written, read,
            types[1].kind == Type::kBfloat)
      .flow = Flow::kWholeWarp;
}

// Lane 8f + r gives the address of row r of fragment f.
Row locate_rows(Warp& warp, const Instruction& instruction, int num_fragments) {
  return locate_shared(warp, instruction, kAllLanes >> (kWarpSize - 8 * num_fragments),
                       kFragmentRowBytes);
}

// In both of these the mode is 1 to transpose.
void load_fragments(Warp& warp, const Instruction& instruction, LaneMask) {
  SharedMemory& shared = warp.block->shared;
  const int num_fragments = instruction.num_written;
  const Row addresses = locate_rows(warp, instruction, num_fragments);
  if (shared.checks_races()) {
    for (int lane = 0; lane < 8 * num_fragments; ++lane) {
      shared.note_read<kFragmentRowBytes>(addresses.lanes[lane], warp.index, lane);
    }
  }
  const uint8_t* memory = shared.at(0);
  for (int index = 0; index < num_fragments; ++index) {
    Row& fragment = *warp.operand<Row>(instruction, index);
    for (int row = 0; row < 8; ++row) {
      std::memcpy(fragment_row(fragment, row), memory + addresses.lanes[8 * index + row],
                  kFragmentRowBytes);
    }
    if (instruction.mode != 0) transpose_fragment(fragment);
  }
}

void store_fragments(Warp& warp, const Instruction& instruction, LaneMask) {
  SharedMemory& shared = warp.block->shared;
  const int num_fragments = instruction.num_operands - 1;
  const Row addresses = locate_rows(warp, instruction, num_fragments);
  for (int index = 0; index < num_fragments; ++index) {
    Row fragment = *warp.operand<Row>(instruction, index + 1);
    if (instruction.mode != 0) transpose_fragment(fragment);
    for (int row = 0; row < 8; ++row) {
      const int lane = 8 * index + row;
      const uint8_t* bytes = fragment_row(fragment, row);
      if (shared.checks_races()) {
        shared.note_write<kFragmentRowBytes>(addresses.lanes[lane], bytes, warp.index, lane);
      }
      std::memcpy(shared.at(addresses.lanes[lane]), bytes, kFragmentRowBytes);
    }
  }
}

void transpose_register(Warp& warp, const Instruction& instruction, LaneMask) {
  transpose_fragment(*warp.operand<Row>(instruction, 0) = *warp.operand<Row>(instruction, 1));
}

void decode_movement(Decoder& decoder) {
  decoder.require_one_of({"m8n8"});
  decoder.require_one_of({"b16"});
  const bool transposes = decoder.take("trans");
  if (decoder.name() == "movmatrix") {
    decoder.emit(transpose_register, {decoder.destination(0, kB32)}, {decoder.source(1, kB32)})
        .flow = Flow::kWholeWarp;
    return;
  }
  const bool loads = decoder.name() == "ldmatrix";
  const size_t count = size_t{1} << decoder.require_one_of({"x1", "x2", "x4"});
  const Address where = decoder.address(loads ? 1 : 0, decoder.take_space());
  std::vector<Reg> fragments;
  for (const Operand& item : decoder.items(loads ? 0 : 1)) {
    fragments.push_back(loads ? decoder.destination(item, kB32) : decoder.source(item, kB32));
  }
  if (fragments.size() != count) reject("wrong number of registers");
  (loads ? decoder.emit_access(load_fragments, where, fragments, {}, transposes)
         : decoder.emit_access(store_fragments, where, {}, fragments, transposes))
      .flow = Flow::kWholeWarp;
}

}  // namespace

bool decode_mma(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name != "mma" && name != "ldmatrix" && name != "stmatrix" && name != "movmatrix")
    return false;
  decoder.require_one_of({"sync"});
  decoder.require_one_of({"aligned"});
  if (name == "mma") {
    decode_product(decoder);
  } else {
    decode_movement(decoder);
  }
  return true;
}

}  // namespace graft::sim
