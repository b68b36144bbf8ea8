#include <algorithm>
#include <bit>
#include <numeric>
#include <random>

#include "tests/gpu.h"
#include "tests/portable_code.h"

namespace graft::sim {
namespace {

// Bit patterns that are edge cases for some width of integer or float, and random ones.
std::vector<uint64_t> interesting_values() {
  std::vector<uint64_t> values = {0, 1, 2, 0x3C00, 0x7BFF, 0x7C00, 0x03FF, ~0ULL};
  for (const int bit : {7, 15, 31, 63})
    values.insert(values.end(), {1ULL << bit, (1ULL << bit) - 1});
  for (const double x : {0.5, 1.5, -2.5, 65519.0, 65520.0, 0x1p-25, 0x1.8p-24, -0x1p-140, 1e-310,
                         3e38, 1 + 0x1p-11, 1 + 0x1p-8, HUGE_VAL}) {
    values.push_back(std::bit_cast<uint64_t>(x));
    values.push_back(std::bit_cast<uint32_t>(static_cast<float>(x)));
  }
  std::mt19937_64 random(1);
  while (values.size() < 70) values.push_back(random());
  while (values.size() < 90) {
    values.push_back(std::bit_cast<uint32_t>(std::normal_distribution<float>(0, 100)(random)));
  }
  return values;
}

TEST(CompiledCode, GivesTheBitsOfTheHost) {
  const Gpu gpu;
  const std::vector<uint64_t> values = interesting_values();
  const auto count = static_cast<unsigned>(values.size());
  const size_t total = size_t{count} * count * kMaxResults;
  const CUdeviceptr out = upload(std::vector<uint64_t>(total));
  check(run(load_kernel(fatbin("compiled"), "portable"), {count, count}, upload(values), out));
  const std::vector<uint64_t> found = download<uint64_t>(out, total);
  for (size_t pair = 0; pair < total / kMaxResults; ++pair) {
    const uint64_t a = values[pair / count];
    const uint64_t b = values[pair % count];
    uint64_t expected[kMaxResults] = {};
    compute(a, b, expected);
    const auto [wanted, got] =
        std::mismatch(expected, expected + kMaxResults, &found[pair * kMaxResults]);
    ASSERT_EQ(wanted, expected + kMaxResults)
        << "result " << wanted - expected << std::hex << " for " << a << " and " << b << " is "
        << *got << ", not " << *wanted;
  }
}

TEST(CompiledCode, MathFunctionsKeepTheirDocumentedAccuracy) {
  const Gpu gpu;
  // Large arguments send sinf and cosf to their tables.
  std::vector<float> inputs = {1e5F, -3e9F, 1e30F, 1e-40F, -100.0F, -140.0F, 127.9F};
  std::mt19937 random(1);
  while (inputs.size() < 512) inputs.push_back(std::normal_distribution<float>(0, 5)(random));
  const CUdeviceptr out = allocate(inputs.size() * 12 * sizeof(float));
  check(run(load_kernel(fatbin("compiled"), "functions"), {4, 128}, upload(inputs), out));
  const std::vector<float> found = download<float>(out, inputs.size() * 12);
  const float* next = found.data();
  for (const double x : inputs) {
    const double size = std::fabs(x);
    for (const double expected :
         {std::exp(x), std::exp2(x), std::log(size), std::erf(x), std::tanh(x), std::sin(x),
          std::cos(x), std::log1p(size), 1 / std::sqrt(size), std::pow(size, double{0.3F}),
          std::sin(x), std::exp(x)}) {
      // Within 4 ulps, which is the largest of their bounds in the CUDA programming guide.
      ASSERT_FLOAT_EQ(*next, static_cast<float>(expected))
          << "function " << (next - found.data()) % 12 << " of " << x;
      ++next;
    }
  }
}

TEST(CompiledCode, CubSortsAndScans) {
  const Gpu gpu;
  std::vector<unsigned> keys(256);
  std::ranges::generate(keys, std::mt19937(1));
  const CUdeviceptr address = upload(keys);
  check(run(load_kernel(fatbin("compiled"), "sort_and_scan"), {.threads = 128}, address));
  std::ranges::sort(keys);
  std::partial_sum(keys.begin(), keys.end(), keys.begin());
  EXPECT_EQ(download<unsigned>(address, keys.size()), keys);
}

TEST(CompiledCode, GenericPointersReachEverySpace) {
  const Gpu gpu;
  const struct {
    CUdeviceptr out;
    int entries[8];
  } table{allocate(10 * sizeof(int)), {40, 41, 42, 43, 44, 45, 46, 47}};
  check(run(load_kernel(fatbin("compiled"), "spaces"), {1, 10, 10 * sizeof(int)}, table));
  EXPECT_THAT(download<int>(table.out, 10),
              testing::ElementsAre(100, 199, 302, 43, 0, 105, 206, 307, 40, 1));
}

}  // namespace
}  // namespace graft::sim
