#pragma once

#include <cstdint>

namespace graft::cuda {

inline constexpr int kProbeInputs = 10;
inline constexpr int kProbeOutputs = 4;

// A probe applies one instruction to each thread's words. A block is one warp.
struct ProbeArgs {
  const std::uint32_t* inputs;  // [threads, kProbeInputs]
  std::uint32_t* outputs;       // [threads, kProbeOutputs]
};

}  // namespace graft::cuda
