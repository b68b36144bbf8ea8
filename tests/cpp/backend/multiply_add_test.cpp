#include <cmath>
#include <limits>

#include "support/backends.h"

namespace graft::test {
namespace {

using MultiplyAddTest = KernelTest;

// In each case a * b + c lies just off the middle of two floats, by less than a double can show, so
// that rounding it to a double and then to a float goes wrong for one sign.
TEST_P(MultiplyAddTest, RoundsOnlyOnce) {
  std::vector<float> a;
  std::vector<float> b;
  std::vector<float> c;
  const auto add_case = [&](float scale, float half_ulp, float addend) {
    for (const float sign : {1.0F, -1.0F}) {
      // Four lanes of each, so that no other case sends its vector down a slower path.
      a.insert(a.end(), 4, (1 + 0x1p-23F) * scale * sign);
      b.insert(b.end(), 4, (1 - 0x1p-23F) * half_ulp);
      c.insert(c.end(), 4, addend);
    }
  };
  add_case(1, 0x1p-24F, 1 + 0x1p-23F);
  add_case(0x1p-75F, 0x1p-75F, 0x1p-128F + 0x1p-149F);
  add_case(0x1p-75F, 0x1p-75F, 0x1p-126F - 0x1p-149F);
  add_case(0x1p50F, 0x1p53F, std::numeric_limits<float>::max());
  for (std::vector<float>* operands : {&a, &b, &c}) {
    const std::vector<float> more = random_floats(4096, random_);
    operands->insert(operands->end(), more.begin(), more.end());
  }
  std::vector<float> out(a.size());
  const float* input = a.data();
  GetParam()->recurrent.convolve(
      {static_cast<int>(a.size()), 1, &input, b.data(), 0, c.data(), nullptr, out.data()});
  for (std::size_t i = 0; i < a.size(); ++i) ASSERT_EQ(out[i], std::fma(a[i], b[i], c[i])) << i;
}

GRAFT_ON_EVERY_INSTRUCTION_SET(MultiplyAddTest);

}  // namespace
}  // namespace graft::test
