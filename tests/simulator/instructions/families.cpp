#include "instructions/families.h"

#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

template <typename T>
void blend(void* to, const void* from, LaneMask active) {
  T* __restrict old_values = static_cast<T*>(to);
  const T* __restrict new_values = static_cast<const T*>(from);
#pragma GCC unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const T chosen = -static_cast<T>((active & kLaneBits[lane]) != 0);
    old_values[lane] = (new_values[lane] & chosen) | (old_values[lane] & ~chosen);
  }
}

}  // namespace

void blend32(void* to, const void* from, LaneMask active) { blend<uint32_t>(to, from, active); }
void blend64(void* to, const void* from, LaneMask active) { blend<uint64_t>(to, from, active); }

void decode_instruction(Decoder& decoder) {
  // The arithmetic families come last, since they claim an instruction by its type alone.
  for (const auto family :
       {decode_move, decode_memory, decode_bits, decode_comparison, decode_conversion,
        decode_bulk_copy, decode_async_copy, decode_collective, decode_mma, decode_wgmma,
        decode_integer, decode_float, decode_half}) {
    if (family(decoder)) return;
  }
  reject("unknown instruction");
}

}  // namespace graft::sim
