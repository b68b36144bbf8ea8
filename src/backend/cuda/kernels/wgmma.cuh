#pragma once

#include "backend/cuda/kernels/matmul.cuh"

// The matmul's products with Hopper's wgmma. The weights come from registers and x from shared
// memory. The instructions run asynchronously, while the warps decode the second half of a chunk.

namespace graft::cuda {

#define GRAFT_SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define GRAFT_SUMS_8(i) GRAFT_SUMS_4(i), GRAFT_SUMS_4(i + 1)
#define GRAFT_SUMS_16(i) GRAFT_SUMS_8(i), GRAFT_SUMS_8(i + 2)
#define GRAFT_SUMS_32(i) GRAFT_SUMS_16(i), GRAFT_SUMS_16(i + 4)
#define GRAFT_SUMS_64(i) GRAFT_SUMS_32(i), GRAFT_SUMS_32(i + 8)

#define GRAFT_NAMES_4 "%0, %1, %2, %3"
#define GRAFT_NAMES_8 GRAFT_NAMES_4 ", %4, %5, %6, %7"
#define GRAFT_NAMES_16 GRAFT_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define GRAFT_NAMES_32                                                            \
  GRAFT_NAMES_16                                                                  \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, " \
  "%31"
#define GRAFT_NAMES_64                                                               \
  GRAFT_NAMES_32                                                                     \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Starts sums [64, tokens] += a [64, 16] * x [16, tokens], by four warps.
#define GRAFT_DEFINE_WGMMA(tokens, count, inputs)                                            \
  GRAFT_DEVICE void wgmma(float(&sums)[tokens / 8][4], const Fragment& a, std::uint64_t x) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #tokens                                 \
                 "k16.f32.f16.f16 {" GRAFT_NAMES_##count "}, " inputs ", 1, 1, 1, 0;"        \
                 : GRAFT_SUMS_##count(0)                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(x)                        \
                 : "memory");                                                                \
  }

GRAFT_DEFINE_WGMMA(8, 4, "{%4, %5, %6, %7}, %8")
GRAFT_DEFINE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12")
GRAFT_DEFINE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20")
GRAFT_DEFINE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36")
GRAFT_DEFINE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68")

// The wgmma matrix descriptor for 16 columns of x, given their shared memory address / 16. It
// selects the 128-byte swizzle, and a stride of 1,024 bytes between groups of 8 tokens.
GRAFT_DEVICE std::uint64_t describe_x(std::uint32_t address_in_octets) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kGroupStride = std::uint64_t{8 * kPanelRowBytes / 16} << 32;
  constexpr std::uint32_t kUnusedStride = 1 << 16;
  return kSwizzle128 | kGroupStride | (kUnusedStride + address_in_octets);
}

// Keeps the compiler from moving its own reads and writes of the sums past this point.
template <int kTiles>
GRAFT_DEVICE void pin_sums(float (&sums)[kTiles][4]) {
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

// Adds one stage to `sums`. `x` is a shared address, and `weights` is the warp's row tile.
//
// Nothing is in flight on return, and the other warpgroup keeps the tensor cores busy meanwhile.
// With a wgmma in flight between calls, ptxas would reserve every decoder's A registers throughout
// the kernel, run out of them, and serialize all wgmma instructions.
template <class Decoder, int kTiles>
GRAFT_DEVICE void multiply_stage(const Decoder& decoder, std::uint32_t x, const std::byte* weights,
                                 float (&sums)[kTiles][4]) {
  constexpr int kSteps = Decoder::kSteps;
  const std::uint32_t x_in_octets = x % (1 << 18) / 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    Fragment a[kSteps];
    decoder.decode(weights, half, a);
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
    pin_sums(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const unsigned offset = offset_of_octet<8 * kTiles>(0, 2 * (half * kSteps + step));
      wgmma(sums, a[step], describe_x(x_in_octets + offset / 16));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin_sums(sums);
}

}  // namespace graft::cuda
