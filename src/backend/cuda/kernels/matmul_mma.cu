// The tensor-core matmul with mma.sync, for every GPU from sm_80 on.

#include "backend/cuda/kernels/matmul.cuh"

namespace graft::cuda {
namespace {

template <int kTileTokens>
class MmaCore {
 public:
  static constexpr int kTokens = kTileTokens;
  static constexpr bool kIsWgmma = false;
  // With 64 or more tokens, a warp takes twice the rows and half the tokens. This halves its reads
  // of x, which would otherwise make shared memory the bottleneck.
  static constexpr int kRowTiles = kTokens >= 64 ? 2 : 1;
  static constexpr int kTokenTiles = kTokens / 8 / kRowTiles;

  GRAFT_DEVICE explicit MmaCore(const OutputTile& tile)
      : warp_(uniform_warp_index()),
        has_work_(first_row_tile() * kStep < tile.num_rows && first_token() < tile.num_tokens) {}

  [[nodiscard]] GRAFT_DEVICE int first_row_tile() const { return warp_ * kRowTiles % kMatmulWarps; }
  [[nodiscard]] GRAFT_DEVICE int first_token() const {
    return kRowTiles == 1 ? 0 : warp_ * kRowTiles / kMatmulWarps * kTokenTiles * 8;
  }
  GRAFT_DEVICE static void publish_copies() {}
  GRAFT_DEVICE void wait() {}

  template <class Decoder>
  GRAFT_DEVICE void multiply(const Decoder& decoder, const std::byte* x, const std::byte* weights,
                             int row_tile_bytes) {
    if (!has_work_) return;
    constexpr int kSteps = Decoder::kSteps;
    const unsigned lane = threadIdx.x % kWarpSize;
    // The widest tile has too few registers to decode both halves of a chunk at once. The longest
    // decoder is repeated only for narrow tiles, which it limits, to keep the build short.
    constexpr bool kIsLong = Decoder::kEncoding == Encoding::kOtherBlocks;
#pragma unroll(kTokens == kMaxTileTokens || (kIsLong && kTokens > 16) ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      Fragment a[kRowTiles][kSteps];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        decoder.decode(weights + (first_row_tile() + r) * row_tile_bytes, half, a[r]);
      }
#pragma unroll
      for (int step = 0; step < kSteps; step += kStepsPerLoad) {
        const unsigned octet = 2 * (half * kSteps + step) + lane / 8 % (2 * kStepsPerLoad);
        const unsigned token = first_token() + lane / 16 % kTilesPerLoad * 8 + lane % 8;
        const std::uint32_t address = shared_address(x) + offset_of_octet<kTokens>(token, octet);
#pragma unroll
        for (int t = 0; t < kTokenTiles; t += kTilesPerLoad) {
          Half2 b[4];
          load_matrices(b, address + t * 8 * kPanelRowBytes);
#pragma unroll
          for (int i = 0; i < 2; ++i) {
#pragma unroll
            for (int r = 0; r < kRowTiles; ++r) {
              mma(sums[r * kTokenTiles + t + i % kTilesPerLoad], a[r][step + i % kStepsPerLoad],
                  b[2 * i], b[2 * i + 1]);
            }
          }
        }
      }
    }
  }

  float sums[kRowTiles * kTokenTiles][4];

 private:
  // One ldmatrix feeds two mma instructions. Where possible they belong to different token tiles,
  // so that they do not depend on the same accumulator.
  static constexpr int kTilesPerLoad = std::min(kTokenTiles, 2);
  static constexpr int kStepsPerLoad = 2 / kTilesPerLoad;

  unsigned warp_;
  bool has_work_;
};

}  // namespace

GRAFT_MATMUL_KERNEL(matmul_mma, MmaCore, 8)
GRAFT_MATMUL_KERNEL(matmul_mma, MmaCore, 16)
GRAFT_MATMUL_KERNEL(matmul_mma, MmaCore, 32)
GRAFT_MATMUL_KERNEL(matmul_mma, MmaCore, 64)
GRAFT_MATMUL_KERNEL(matmul_mma, MmaCore, 128)

}  // namespace graft::cuda
