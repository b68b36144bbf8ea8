// The instructions whose rounding or layout the simulator has to model, one kernel each.

#include "backend/cuda/kernels/tensor_cores.cuh"
#include "probes.h"

namespace graft::cuda {

using Word = std::uint32_t;

#define GRAFT_PROBE(name)                                         \
  GRAFT_DEVICE void name(const Word* in, Word* out);              \
  GRAFT_KERNEL(kWarpSize) probe_##name(const ProbeArgs args) {    \
    const unsigned thread = blockIdx.x * kWarpSize + threadIdx.x; \
    Word out[kProbeOutputs] = {};                                 \
    name(args.inputs + thread * kProbeInputs, out);               \
    for (int i = 0; i < kProbeOutputs; ++i) {                     \
      args.outputs[thread * kProbeOutputs + i] = out[i];          \
    }                                                             \
  }                                                               \
  GRAFT_DEVICE void name(const Word* in, Word* out)

GRAFT_PROBE(mma_sums) {
  float sums[4];
  for (int i = 0; i < 4; ++i) sums[i] = __uint_as_float(in[6 + i]);
  mma(sums, {in[0], in[1], in[2], in[3]}, in[4], in[5]);
  for (int i = 0; i < 4; ++i) out[i] = __float_as_uint(sums[i]);
}

GRAFT_PROBE(half_arithmetic) {
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(out[0]) : "r"(in[0]), "r"(in[1]));
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(out[1]) : "r"(in[0]), "r"(in[1]));
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(out[2]) : "r"(in[0]), "r"(in[1]), "r"(in[2]));
}

GRAFT_PROBE(conversions) {
  const float value = __uint_as_float(in[6]);
  out[0] = to_half2(value, __uint_as_float(in[7]));
  out[1] = __float_as_uint(half_to_float(static_cast<std::uint16_t>(in[0])));
  out[2] = __float2int_rn(value);
  out[3] = static_cast<Word>(__float2ull_rz(value * 0x1p20F));
}

GRAFT_PROBE(float_arithmetic) {
  const float a = __uint_as_float(in[6]);
  const float b = __uint_as_float(in[7]);
  out[0] = __float_as_uint(fmaf(a, b, __uint_as_float(in[8])));
  out[1] = __float_as_uint(a / b);
  out[2] = __float_as_uint(sqrtf(a));
  out[3] = __float_as_uint(fmaxf(a, b));
}

GRAFT_PROBE(bit_operations) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(out[0]) : "r"(in[0]), "r"(in[1]), "r"(in[2]));
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(out[1]) : "r"(in[0]), "r"(in[1]), "r"(in[2]));
  out[2] = __shfl_sync(kAllLanes, in[0], static_cast<int>(in[1] % kWarpSize));
  out[3] = __ballot_sync(kAllLanes, in[0] & 1);
}

GRAFT_PROBE(matrix_loads) {
  __shared__ uint4 rows[kWarpSize];
  rows[threadIdx.x] = {in[0], in[1], in[2], in[3]};
  __syncwarp();
  Half2 plain[4];
  Half2 transposed[4];
  load_matrices(plain, shared_address(&rows[threadIdx.x]));
  load_matrices_transposed(transposed, shared_address(&rows[threadIdx.x]));
  for (int i = 0; i < 4; ++i) out[i] = plain[i] + 3 * transposed[i];
}

}  // namespace graft::cuda
