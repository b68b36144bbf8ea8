#include "support.h"

#include <bit>
#include <cmath>

#include "backend/reference/reference_backend.h"

namespace graft::test {
namespace {

template <class Matches>
::testing::AssertionResult compare(std::span<const float> a, std::span<const float> b,
                                   const Matches& matches) {
  if (a.size() != b.size()) {
    return ::testing::AssertionFailure() << a.size() << " values against " << b.size();
  }
  for (std::size_t i = 0; i < a.size(); ++i) {
    if (matches(a[i], b[i])) continue;
    return ::testing::AssertionFailure() << "value " << i << " is " << a[i] << " against " << b[i];
  }
  return ::testing::AssertionSuccess();
}

}  // namespace

::testing::AssertionResult same_bits(std::span<const float> a, std::span<const float> b) {
  return compare(a, b,
                 [](float x, float y) { return std::bit_cast<int>(x) == std::bit_cast<int>(y); });
}

::testing::AssertionResult all_near(std::span<const float> actual, std::span<const float> expected,
                                    double tolerance) {
  return compare(actual, expected, [&](float x, float y) {
    return std::isnan(y) ? std::isnan(x) : x == y || std::abs(x - y) <= tolerance;
  });
}

void CudaTest::SetUp() {
  const auto device = std::make_shared<cuda::Device>(0);
  if (GetParam() == cuda::Path::kWgmma && device->gpu().architecture != 90) {
    GTEST_SKIP() << "wgmma needs a Hopper GPU";
  }
  reference_ = make_reference_backend(one_thread_);
  gpu_ = std::make_unique<cuda::CudaBackend>(device, GetParam());
}

std::string name_of_path(const ::testing::TestParamInfo<cuda::Path>& info) {
  return cuda::name_of(info.param);
}

}  // namespace graft::test
