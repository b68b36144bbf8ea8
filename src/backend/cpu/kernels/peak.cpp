#include "backend/cpu/kernels/int8_dot.h"
#include "backend/cpu/kernels/kernels.h"

namespace graft::cpu::GRAFT_ISA {
namespace {

constexpr int kWeightVectors = 2;
constexpr int kInputWords = kAccumulators / kWeightVectors;

// Makes the compiler assume that `value` is read and changed here.
template <class T>
GRAFT_INLINE void expose(T& value) {
  asm volatile("" : "+m"(value));
}

// Repeats sums = add(sums, prepared weights, broadcast x) on a tile that fills the registers.
template <class Sums, class Prepare, class Add>
GRAFT_INLINE std::int64_t repeat(int rounds, int products, const Prepare& prepare, const Add& add) {
  U32 vectors[kWeightVectors] = {};
  std::uint32_t words[kInputWords] = {};
  expose(vectors);
  const decltype(prepare(U32{})) weights[kWeightVectors] = {prepare(vectors[0]),
                                                            prepare(vectors[1])};
  Sums sums[kAccumulators] = {};
  for (int round = 0; round < rounds; ++round) {
    expose(words);
    GRAFT_UNROLL
    for (int i = 0; i < kInputWords; ++i) {
      const U32 x = splat_word(words[i]);
      GRAFT_UNROLL
      for (int v = 0; v < kWeightVectors; ++v) {
        sums[i * kWeightVectors + v] = add(sums[i * kWeightVectors + v], weights[v], x);
      }
    }
  }
  Sums total{};
  GRAFT_UNROLL
  for (int i = 0; i < kInputWords; ++i) total += sums[2 * i] + sums[2 * i + 1];
  expose(total);
  return std::int64_t{rounds} * kAccumulators * products;
}

template <class Dot>
std::int64_t repeat_dot(int rounds) {
  return repeat<typename Dot::Sums>(
      rounds, kVectorBytes, [](U32 codes) GRAFT_LAMBDA { return Dot::prepare(as<U8>(codes)); },
      [](auto sums, const auto& codes, U32 x)
          GRAFT_LAMBDA { return Dot::add(sums, codes, as<I8>(x)); });
}

}  // namespace

std::int64_t run_peak(Multiplier multiplier, int rounds) {
  if (multiplier == Multiplier::kNarrow) return repeat_dot<NarrowDot>(rounds);
  if (multiplier == Multiplier::kWide) return repeat_dot<WideDot>(rounds);
  return repeat<F32>(
      rounds, kLanes, [](U32 weights) GRAFT_LAMBDA { return as<F32>(weights); },
      [](F32 sums, F32 weights, U32 x)
          GRAFT_LAMBDA { return multiply_add(as<F32>(x), weights, sums); });
}

}  // namespace graft::cpu::GRAFT_ISA
