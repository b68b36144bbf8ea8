#include "base/repeatable_math.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

namespace graft::repeatable {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Adding this rounds a number to an integer, which the sum then holds in its lowest bits.
constexpr double kRoundingBias = 0x1.8p52;

// Each constant is the sum of two parts. The first is short, so that its multiples are exact.
constexpr double kLn2High = 0x1.62e42feep-1;
constexpr double kLn2Low = 0x1.a39ef35793c76p-33;
constexpr double kHalfPiHigh = 0x1.921fbp0;
constexpr double kHalfPiLow = 0x1.5110b4611a626p-22;

constexpr double factorial(int n) { return n <= 1 ? 1 : n * factorial(n - 1); }

template <int kCount>
constexpr std::array<double, kCount> series_of(double (*term)(int)) {
  std::array<double, kCount> terms{};
  for (int i = 0; i < kCount; ++i) terms[i] = term(i);
  return terms;
}

// Taylor series. The last three are in the square of the argument.
constexpr auto kExp = series_of<12>([](int i) { return 1 / factorial(i); });
constexpr auto kAtanh = series_of<8>([](int i) { return 1.0 / (2 * i + 1); });
constexpr auto kSin = series_of<8>([](int i) { return (1 - i % 2 * 2) / factorial(2 * i + 1); });
constexpr auto kCos = series_of<8>([](int i) { return (1 - i % 2 * 2) / factorial(2 * i); });

// Takes four terms at a time, which shortens the chain of dependent operations.
template <std::size_t kCount>
double evaluate(const std::array<double, kCount>& terms, double x) {
  const double square = x * x;
  const auto four_from = [&](std::size_t i) {
    return (terms[i] + terms[i + 1] * x) + (terms[i + 2] + terms[i + 3] * x) * square;
  };
  double sum = four_from(kCount - 4);
  for (std::size_t i = kCount - 4; i > 0; i -= 4) sum = four_from(i - 4) + sum * (square * square);
  return sum;
}

}  // namespace

double exp(double x) {
  if (x < -708) return 0;
  if (!(x <= 709)) return x * kInfinity;
  const double biased = x * std::numbers::log2e + kRoundingBias;
  const double twos = biased - kRoundingBias;
  const auto power = std::bit_cast<double>((std::bit_cast<std::uint64_t>(biased) + 1023) << 52);
  return evaluate(kExp, x - twos * kLn2High - twos * kLn2Low) * power;
}

double log(double x) {
  if (x == 0) return -kInfinity;
  if (x < 0) return std::numeric_limits<double>::quiet_NaN();
  if (!std::isfinite(x)) return x;
  int twos = 0;
  double mantissa = std::frexp(x, &twos);
  if (mantissa < std::numbers::sqrt2 / 2) {
    mantissa *= 2;
    --twos;
  }
  const double ratio = (mantissa - 1) / (mantissa + 1);
  return twos * std::numbers::ln2 + 2 * ratio * evaluate(kAtanh, ratio * ratio);
}

double log1p(double x) {
  const double sum = 1 + x;
  // The second factor makes up for the rounding of the sum.
  return sum == 1 || sum == kInfinity ? x : log(sum) * (x / (sum - 1));
}

SinCos sin_cos(float angle) {
  double x = angle;
  if (std::abs(x) > 0x1p31) x = std::remainder(x, 2 * std::numbers::pi);
  const double biased = x * (2 * std::numbers::inv_pi) + kRoundingBias;
  const double quarters = biased - kRoundingBias;
  const double rest = x - quarters * kHalfPiHigh - quarters * kHalfPiLow;
  const auto sin = static_cast<float>(rest * evaluate(kSin, rest * rest));
  const auto cos = static_cast<float>(evaluate(kCos, rest * rest));
  const std::array cycle = {sin, cos, -sin, -cos};
  const auto quadrant = std::bit_cast<std::uint64_t>(biased);
  return {cycle[quadrant % 4], cycle[(quadrant + 1) % 4]};
}

}  // namespace graft::repeatable
