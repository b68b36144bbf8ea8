#include "backend/cpu/block_layout.h"
#include "backend/cpu/self_test.h"
#include "support/backends.h"
#include "support/tile_model.h"

// The bits of the AMX kernels are compared with the other sets' in tests/digests.

#ifndef GRAFT_NO_STAND_IN

namespace graft::test {
namespace {

using cpu::Encoding;

bool runs_on_tiles(const cpu::MatmulSample& sample) {
  const TileModel& model = TileModel::of_this_thread();
  const std::int64_t before = model.num_products();
  cpu::run_sample(cpu::wide_amx::kernels(), sample);
  EXPECT_FALSE(model.is_configured());
  return model.num_products() > before;
}

TEST(Tiles, TakeManyTokensOfIntegersAndEvenOneOfBf16AndAreThenReleased) {
  for (const Encoding encoding : {Encoding::kInt4, Encoding::kInt8, Encoding::kCodebook}) {
    EXPECT_TRUE(runs_on_tiles({encoding, 8, 4, 192, 128}));
    EXPECT_FALSE(runs_on_tiles({encoding, 7, 4, 192, 128}));
    EXPECT_FALSE(runs_on_tiles({encoding, 8, 4, 192, 16}));
  }
  for (int layout = 0; layout < cpu::kNumBlockLayouts; ++layout) {
    EXPECT_EQ(runs_on_tiles({Encoding::kBlocks, 8, 4, 256, cpu::kRunCols, layout}),
              cpu::kBlockLayouts[layout].group_cols == 32);
  }
  EXPECT_TRUE(runs_on_tiles({Encoding::kBf16, 1, 1, 2}));
  EXPECT_FALSE(runs_on_tiles({Encoding::kF16, 8, 4, 64}));
}

TEST(Tiles, ARowOfBf16HasTheSameBitsInEveryBatch) {
  ThreadPool pool(2);
  Random random;
  const auto backend = make_cpu_backend(pool, cpu::wide_amx::kernels(), false);
  const auto weight =
      backend->make_weight(random_dense(Form::kBf16, 83, 301, random), WeightUse::kLayer);
  Matrix x(70, weight->cols(), random);
  const auto rows_of = [&](int begin, int end) {
    Matrix out(end - begin, weight->rows());
    backend->linear(x.tensor().slice(begin, end),
                    std::array{LinearOp{weight.get(), out.tensor(), {{0, out.rows}}}});
    return out;
  };
  Matrix whole = rows_of(0, x.rows);
  for (const int size : {1, 2, 16, 17, 33}) {
    EXPECT_TRUE(same_bits(rows_of(size, 2 * size).tensor(), whole.tensor().slice(size, 2 * size)))
        << size;
  }
}

}  // namespace
}  // namespace graft::test

#endif
