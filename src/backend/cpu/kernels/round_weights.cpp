#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace graft::cpu::GRAFT_ISA {

void round_weights(const float* values, int num_groups, std::uint8_t* codes,
                   std::uint16_t* scales) {
  // Two passes, so that no group waits for its own two divisions.
  const float* x = values;
  for (int group = 0; group < num_groups; ++group, x += kMaxBlockSize) {
    I32 magnitudes{};
    for (int i = 0; i < kMaxBlockSize; i += kLanes) {
      magnitudes = larger(magnitudes, load<I32>(x + i) & 0x7FFFFFFF);
    }
    const float exact = larger(as<float>(fold<std::int32_t>(magnitudes, kLarger)) / 127, 1e-30F);
    scales[group] = static_cast<std::uint16_t>((as<std::uint32_t>(exact) + 0xFFFF) >> 16);
  }
  for (int group = 0; group < num_groups; ++group) {
    const float inverse = 1.0F / as<float>(std::uint32_t{scales[group]} << 16);
    for (int i = 0; i < kMaxBlockSize; i += kLanes, values += kLanes, codes += kLanes) {
      const I32 rounded = __builtin_convertvector(load<F32>(values) * inverse + 128.5F, I32);
      store(codes, __builtin_convertvector(__builtin_convertvector(rounded, LaneU16), LaneU8));
    }
  }
}

}  // namespace graft::cpu::GRAFT_ISA
