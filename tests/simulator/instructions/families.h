// The families of instructions. Each decode_* returns false for an opcode that is not its own.
#pragma once

#include "machine/warp.h"
#include "ptx/decoder.h"

namespace graft::sim {

// Asks each family in turn, and rejects an instruction that none of them knows.
void decode_instruction(Decoder& decoder);

bool decode_move(Decoder& decoder);
bool decode_bits(Decoder& decoder);
bool decode_integer(Decoder& decoder);
bool decode_float(Decoder& decoder);
bool decode_half(Decoder& decoder);
bool decode_comparison(Decoder& decoder);
bool decode_conversion(Decoder& decoder);
bool decode_memory(Decoder& decoder);
bool decode_bulk_copy(Decoder& decoder);
bool decode_async_copy(Decoder& decoder);
bool decode_collective(Decoder& decoder);
bool decode_mma(Decoder& decoder);
bool decode_wgmma(Decoder& decoder);

// Emits a read of %tid.x or the like, and returns the register that then holds it.
Reg read_special_register(Decoder& decoder, std::string_view name);

// Puts a check before each instruction that touches a register which a wgmma may still be using.
void guard_async_registers(Draft& draft);

Handler copy_handler(Type type);
void trap(Warp& warp, const Instruction& instruction, LaneMask active);

}  // namespace graft::sim
