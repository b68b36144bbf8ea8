#include "backend/cpu/kernels/kernels.h"
#include "backend/cpu/kernels/matrix/tile_config.h"

// float_matmul() with BF16 weights on AMX. An instruction sums 32 columns before it adds them to
// the output, which rounds unlike any vector instruction. So even one token runs here, and the
// columns are always cut at the same places.
//
// A step is two tiles of tokens by two panels. Tiles 0 and 1 hold the sums of the upper tokens and
// tiles 2 and 3 those of the lower; tiles 4 and 5 hold x, and tiles 6 and 7 the panels' lines.

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kStepTokens = 2 * kMaxTileRows;

void configure(int num_tokens, int step_lines) {
  TileConfig config;
  for (int half = 0; half < 2; ++half) {
    const int rows = smaller(kMaxTileRows, larger(0, num_tokens - half * kMaxTileRows));
    config.shape(2 * half, rows, kLineBytes);
    config.shape(2 * half + 1, rows, kLineBytes);
    config.shape(4 + half, rows, step_lines * 4);
    config.shape(6 + half, step_lines, kLineBytes);
  }
  configure_tiles(&config);
}

// Adds lines [begin, end) of the panels, `step_lines` at a time, for at most kStepTokens tokens.
void multiply_lines(const MatmulTask task, int begin, int end, int step_lines) {
  configure(task.num_tokens, step_lines);
  const std::size_t panel_bytes = task.weight->panel_bytes;
  const std::ptrdiff_t x_bytes = task.x_stride * 4;
  const std::ptrdiff_t sums_bytes = task.sums_stride * 4;
  const auto* x = static_cast<const std::uint32_t*>(task.x);
  const bool has_lower = task.num_tokens > kMaxTileRows;
  for (int panel = 0; panel < task.num_panels; panel += 2) {
    const bool has_second = panel + 1 < task.num_panels;
    const std::byte* lines = task.weight->data + (task.first_panel + panel) * panel_bytes;
    float* sums = task.sums + panel * kPanelRows;
    const std::ptrdiff_t lower = kMaxTileRows * task.sums_stride;
    load_tile<0>(sums, sums_bytes);
    if (has_second) load_tile<1>(sums + kPanelRows, sums_bytes);
    if (has_lower) load_tile<2>(sums + lower, sums_bytes);
    if (has_lower && has_second) load_tile<3>(sums + lower + kPanelRows, sums_bytes);
    for (std::ptrdiff_t line = begin; line < end; line += step_lines) {
      load_tile<4>(x + line, x_bytes);
      load_tile<6>(lines + line * kLineBytes, kLineBytes);
      add_bf16_tile_product<0, 4, 6>();
      if (has_second) {
        load_tile<7>(lines + panel_bytes + line * kLineBytes, kLineBytes);
        add_bf16_tile_product<1, 4, 7>();
      }
      if (has_lower) {
        load_tile<5>(x + kMaxTileRows * task.x_stride + line, x_bytes);
        add_bf16_tile_product<2, 5, 6>();
        if (has_second) add_bf16_tile_product<3, 5, 7>();
      }
    }
    store_tile<0>(sums, sums_bytes);
    if (has_second) store_tile<1>(sums + kPanelRows, sums_bytes);
    if (has_lower) store_tile<2>(sums + lower, sums_bytes);
    if (has_lower && has_second) store_tile<3>(sums + lower + kPanelRows, sums_bytes);
  }
}

}  // namespace

void float_matmul(const MatmulTask& task) {
  if (task.weight->encoding != Encoding::kBf16) return GRAFT_BASE_ISA::kernels().float_matmul(task);
  const int num_lines = task.weight->cols / 2;
  const int num_whole = num_lines / kMaxTileRows * kMaxTileRows;
  for (int first = 0; first < task.num_tokens; first += kStepTokens) {
    MatmulTask part = task;
    part.num_tokens = smaller(kStepTokens, task.num_tokens - first);
    part.x = static_cast<const std::uint32_t*>(task.x) + first * task.x_stride;
    part.sums += first * task.sums_stride;
    if (num_whole > 0) multiply_lines(part, 0, num_whole, kMaxTileRows);
    if (num_whole < num_lines) multiply_lines(part, num_whole, num_lines, num_lines - num_whole);
  }
  release_tiles();
}

}  // namespace graft::cpu::GRAFT_ISA
