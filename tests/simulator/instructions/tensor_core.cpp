#include "instructions/tensor_core.h"

#include <algorithm>
#include <cmath>

#include "instructions/floats.h"
#include "settings.h"

namespace graft::sim {
namespace {

// One row of 8 columns, in the order 0, 2, 4, 6, 1, 3, 5, 7, in which two registers hold them.
using Columns = float __attribute__((vector_size(32)));
using Halves = uint16_t __attribute__((vector_size(16)));

Columns fma(float a, Columns b, Columns c) {
#ifdef __FMA__
  return _mm256_fmadd_ps(_mm256_set1_ps(a), b, c);
#else
  for (int n = 0; n < 8; ++n) c[n] = std::fma(a, b[n], c[n]);
  return c;
#endif
}

// Three rounds of interleaving row i with row i + 4 transpose an 8 x 8 matrix.
[[gnu::always_inline]] inline void transpose(Halves (&rows)[8]) {
#pragma GCC unroll 3
  for (int round = 0; round < 3; ++round) {
    Halves mixed[8];
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      mixed[2 * i] = __builtin_shufflevector(rows[i], rows[i + 4], 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + 4], 4, 12, 5, 13, 6, 14, 7, 15);
    }
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) rows[i] = mixed[i];
  }
}

Columns low_halves(Columns a, Columns b) {
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 8, 9, 10, 11);
}

Columns high_halves(Columns a, Columns b) {
  return __builtin_shufflevector(a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

// The exponent that the hardware sees: a subnormal has the least, and a zero does not count.
int exponent_of(float x, int least) {
  const int exponent = static_cast<int>(std::bit_cast<uint32_t>(x) >> 23 & 0xFF) - 127;
  return x == 0 ? -1000 : std::max(exponent, least);
}

// Adds a block of products to `sums` as tensor cores do. They align the products and the old sum to
// the largest exponent among them, cut each to `sum_bits` fraction bits, add exactly, and truncate.
Columns add_as_hardware(const float* a, const Columns* b, int count, Columns sums,
                        int least_exponent) {
  int top[8];
  for (int n = 0; n < 8; ++n) top[n] = std::max(exponent_of(sums[n], -126), -300);
  for (int k = 0; k < count; ++k) {
    const int exponent = exponent_of(a[k], least_exponent);
#pragma GCC unroll 1
    for (int n = 0; n < 8; ++n) {
      top[n] = std::max(top[n], exponent + exponent_of(b[k][n], least_exponent));
    }
  }
  const int sum_bits = settings().card.sum_bits;
  double scales[8];
  double totals[8];
  for (int n = 0; n < 8; ++n) {
    scales[n] = std::bit_cast<double>(static_cast<uint64_t>(1023 + sum_bits - top[n]) << 52);
    totals[n] = std::trunc(sums[n] * scales[n]);
  }
  for (int k = 0; k < count; ++k) {
#pragma GCC unroll 1
    for (int n = 0; n < 8; ++n) totals[n] += std::trunc(double{a[k]} * b[k][n] * scales[n]);
  }
  for (int n = 0; n < 8; ++n) {
    // Clearing 29 bits of a double's fraction leaves the 23 of a float. Adding 0 turns -0 into +0.
    const auto truncated = std::bit_cast<double>(std::bit_cast<uint64_t>(totals[n]) >> 29 << 29);
    sums[n] = static_cast<float>(truncated / scales[n] + 0.0);
  }
  return sums;
}

}  // namespace

void transpose_fragment(Row& fragment) {
  Halves rows[8];
  std::memcpy(rows, &fragment, sizeof rows);
  transpose(rows);
  std::memcpy(&fragment, rows, sizeof rows);
}

LeftTile::LeftTile(const Row* const* fragments, int num_steps, bool is_bfloat)
    : num_steps_(num_steps), is_bfloat_(is_bfloat) {
  for (int index = 0; index < 2 * num_steps; ++index) {
    widen_halves(fragments[index], values_[index][0], 64, is_bfloat);
  }
}

void LeftTile::multiply(const Row* const* b, const Row* const* c, Row* const* d) const {
  Columns right[16];  // By input.
  for (int step = 0; step < num_steps_; ++step) {
    const auto* columns = reinterpret_cast<const Halves*>(b[step]);
    Halves rows[8] = {columns[0], columns[2], columns[4], columns[6],
                      columns[1], columns[3], columns[5], columns[7]};
    transpose(rows);
    widen_halves(rows, reinterpret_cast<float*>(&right[8 * step]), 64, is_bfloat_);
  }
  Columns sums[2][8];
  for (int half = 0; half < 2; ++half) {
    const auto* even = reinterpret_cast<const Columns*>(c[2 * half]);
    const auto* odd = reinterpret_cast<const Columns*>(c[2 * half + 1]);
    for (int pair = 0; pair < 4; ++pair) {
      sums[half][2 * pair] = low_halves(even[pair], odd[pair]);
      sums[half][2 * pair + 1] = high_halves(even[pair], odd[pair]);
    }
  }
  const bool exact = settings().exact_sums;
  for (int half = 0; half < 2; ++half) {
    if (exact) {
      const int count = std::min(settings().card.sum_block, 8 * num_steps_);
      for (int row = 0; row < 8; ++row) {
        float left[16];
        for (int k = 0; k < 8 * num_steps_; ++k) left[k] = values_[k / 8 * 2 + half][row][k % 8];
        for (int k = 0; k < 8 * num_steps_; k += count) {
          sums[half][row] =
              add_as_hardware(left + k, right + k, count, sums[half][row], is_bfloat_ ? -126 : -14);
        }
      }
      continue;
    }
    Columns chains[8];
    for (int row = 0; row < 8; ++row) chains[row] = sums[half][row];
    for (int step = 0; step < num_steps_; ++step) {
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) {
          chains[row] = fma(values_[2 * step + half][row][k], right[8 * step + k], chains[row]);
        }
      }
    }
    for (int row = 0; row < 8; ++row) sums[half][row] = chains[row];
  }
  for (int half = 0; half < 2; ++half) {
    auto* even = reinterpret_cast<Columns*>(d[2 * half]);
    auto* odd = reinterpret_cast<Columns*>(d[2 * half + 1]);
    for (int pair = 0; pair < 4; ++pair) {
      even[pair] = low_halves(sums[half][2 * pair], sums[half][2 * pair + 1]);
      odd[pair] = high_halves(sums[half][2 * pair], sums[half][2 * pair + 1]);
    }
  }
}

void spoil(Row& sums) {
  for (uint32_t& lane : sums.lanes) lane = std::bit_cast<uint32_t>(std::bit_cast<float>(lane) + 1);
}

}  // namespace graft::sim
