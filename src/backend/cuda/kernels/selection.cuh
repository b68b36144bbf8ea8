#pragma once

#include <cstdint>

#include "backend/cuda/kernels/sampler.h"
#include "backend/cuda/kernels/strip.cuh"

// Argmax, radix selection and sorting over a vocabulary, by one thread block. All threads must call
// these functions together, and all get the same result. Sums are integer, so the order of addition
// does not affect them.

namespace graft::cuda {

// A count of tokens, or a sum of their weights in fixed point.
using Mass = unsigned long long;
// A token's value in the high half and its id in the low half, such that a better token has a
// larger key and no two have the same.
using RankKey = unsigned long long;

inline constexpr int kBinsPerThread = 4;

struct SelectionMemory {
  // Shared memory has native atomic adds only for 32 bits, so each bin's mass is in two halves.
  unsigned low_bins[kBinsPerThread * kMaxSampleThreads];
  unsigned high_bins[kBinsPerThread * kMaxSampleThreads];
  Mass of_warps[kMaxSampleThreads / kWarpSize];
  Mass found[3];
  int num_collected;
};

// Orders floats as unsigned integers, with both zeros equal.
GRAFT_DEVICE unsigned ordered_bits(float value) {
  const unsigned bits = __float_as_uint(value + 0.0F);
  return bits ^ (static_cast<int>(bits) < 0 ? 0xFFFFFFFF : 0x80000000);
}

GRAFT_DEVICE float from_ordered_bits(unsigned bits) {
  return __uint_as_float(bits ^ (static_cast<int>(bits) < 0 ? 0x80000000 : 0xFFFFFFFF));
}

// The vocabulary size, with the sort keys, fixed-point scale and row loops that depend on it.
class Vocabulary {
 public:
  explicit GRAFT_DEVICE Vocabulary(int size)
      : size_(size),
        spare_bits_(__clz(size)),
        unit_(__int_as_float((127 + 31 + spare_bits_) << 23)) {}

  [[nodiscard]] GRAFT_DEVICE int size() const { return size_; }

  // The id is left-aligned in the low half, so that radix selection spends no pass on unused bits.
  [[nodiscard]] GRAFT_DEVICE RankKey key(unsigned value_bits, int id) const {
    return RankKey{value_bits} << 32 | ~static_cast<unsigned>(id) << spare_bits_;
  }
  [[nodiscard]] GRAFT_DEVICE int id_of(RankKey key) const {
    return static_cast<int>(~static_cast<unsigned>(key) >> spare_bits_);
  }

  // Converts a weight in [0, 1] to fixed point, scaled as far as a whole row's sum fits in 63 bits.
  [[nodiscard]] GRAFT_DEVICE Mass mass(float weight) const {
    return __float2ull_rz(weight * unit_);
  }
  [[nodiscard]] GRAFT_DEVICE float weight(Mass mass) const { return __ull2float_rn(mass) / unit_; }

  // Calls visit(strip) with this thread's share of each strip of a row, in order.
  template <class Visit>
  GRAFT_DEVICE void for_each_strip(const float* row, const Visit& visit) const {
#pragma unroll 1
    for (int index = 0; index * Strip::width() < size_; ++index) {
      Strip strip(index, size_);
      strip.load(row);
      visit(strip);
    }
  }

  // Calls visit(id, value) for this thread's share of a row, in order.
  template <class Visit>
  GRAFT_DEVICE void for_each(const float* row, const Visit& visit) const {
    for_each_strip(row, [&](Strip& strip) { strip.for_each(visit); });
  }

  // out[id] = change(id, row[id]), visible to the whole block on return. `out` may be `row`.
  template <class Change>
  GRAFT_DEVICE void transform(const float* row, float* out, const Change& change) const {
    __syncthreads();
    for_each_strip(row, [&](Strip& strip) {
      strip.for_each([&](int id, float& value) { value = change(id, value); });
      strip.store(out);
    });
    __syncthreads();
  }

 private:
  int size_;
  int spare_bits_;  // the high bits of a 32-bit word that no id uses
  float unit_;
};

// Ranks tokens by their logits, and gives each a mass of 1.
struct ByLogit {
  static constexpr bool kIsCount = true;
  static GRAFT_DEVICE unsigned bits(float logit) { return ordered_bits(logit); }
  static GRAFT_DEVICE float value_in(RankKey key) {
    return from_ordered_bits(static_cast<unsigned>(key >> 32));
  }
};

// Ranks tokens by weight, and uses the weight as the mass. Weights are in [0, 1], so the top two
// bits of the float are zero and are shifted out.
struct ByWeight {
  static constexpr bool kIsCount = false;
  static GRAFT_DEVICE unsigned bits(float weight) { return __float_as_uint(weight) << 2; }
  static GRAFT_DEVICE float value_in(RankKey key) {
    return __uint_as_float(static_cast<unsigned>(key >> 34));
  }
};

GRAFT_DEVICE Mass block_sum(Mass mass, SelectionMemory& memory) {
  return block_reduce(mass, memory.of_warps, [](Mass a, Mass b) { return a + b; });
}

// The sum of the masses of the threads before this one.
GRAFT_DEVICE Mass mass_before(Mass own, SelectionMemory& memory) {
  const int lane = threadIdx.x % kWarpSize;
  Mass sum = own;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Mass lower = __shfl_up_sync(kAllLanes, sum, distance);
    if (lane >= distance) sum += lower;
  }
  if (lane == kWarpSize - 1) memory.of_warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  for (unsigned warp = 0; warp < threadIdx.x / kWarpSize; ++warp) sum += memory.of_warps[warp];
  __syncthreads();
  return sum - own;
}

// The item at which a running sum reaches a target.
struct Crossing {
  int index;
  Mass mass;    // the item's own mass
  Mass needed;  // target - (sum of the earlier items), from 1 to `mass`
};

// Each thread owns `per_thread` consecutive items. Requires 1 <= target <= the sum of all masses.
template <class MassOf>
GRAFT_DEVICE Crossing find_crossing(int per_thread, Mass target, SelectionMemory& memory,
                                    const MassOf& mass_of) {
  int index = static_cast<int>(threadIdx.x) * per_thread;
  Mass own = 0;
  for (int i = 0; i < per_thread; ++i) own += mass_of(index + i);
  Mass before = mass_before(own, memory);
  if (before < target && target <= before + own) {
#pragma unroll 1
    for (; before + mass_of(index) < target; ++index) before += mass_of(index);
    memory.found[0] = index;
    memory.found[1] = mass_of(index);
    memory.found[2] = target - before;
  }
  __syncthreads();
  return {static_cast<int>(memory.found[0]), memory.found[1], memory.found[2]};
}

// The best token, or an infinite value if the row has a NaN.
GRAFT_DEVICE ScoredToken find_best(const Vocabulary& vocabulary, const float* row,
                                   SelectionMemory& memory) {
  ScoredToken best{0, -infinity()};
  bool has_nan = false;
  vocabulary.for_each(row, [&](int id, float value) {
    has_nan |= value != value;
    if (value > best.value) best = {id, value};
  });
  const RankKey key =
      block_reduce(vocabulary.key(ordered_bits(has_nan ? infinity() : best.value), best.id),
                   memory.of_warps, [](RankKey a, RankKey b) { return max(a, b); });
  return {vocabulary.id_of(key), ByLogit::value_in(key)};
}

// Radix selection. Returns a threshold such that the tokens with key >= threshold are the smallest
// set of best tokens whose mass is at least `target`. Values below `floor` are skipped, and the
// remaining mass must be at least `target`.
template <class Order>
GRAFT_DEVICE RankKey select_best(const Vocabulary& vocabulary, const float* row, Mass target,
                                 float floor, SelectionMemory& memory) {
  const int num_bins = kBinsPerThread * static_cast<int>(blockDim.x);
  const int digit_bits = 31 - __clz(num_bins);
  // Invariant: the threshold lies in [low, low + 2^shift).
  RankKey low = 0;
  int shift = 64;
  while (true) {
    const int step = min(digit_bits, shift);
    shift -= step;
    for (int bin = threadIdx.x; bin < num_bins; bin += blockDim.x) {
      memory.low_bins[bin] = memory.high_bins[bin] = 0;
    }
    __syncthreads();
    vocabulary.for_each(row, [&](int id, float value) {
      if (value < floor) return;
      const RankKey digit = (vocabulary.key(Order::bits(value), id) - low) >> shift;
      if (digit >= 1U << step) return;
      const int bin = num_bins - 1 - static_cast<int>(digit);
      if constexpr (Order::kIsCount) {
        atomicAdd(&memory.low_bins[bin], 1U);
      } else {
        const Mass mass = vocabulary.mass(value);
        const unsigned before = atomicAdd(&memory.low_bins[bin], static_cast<unsigned>(mass));
        atomicAdd(&memory.high_bins[bin], static_cast<unsigned>((mass + before) >> 32));
      }
    });
    __syncthreads();
    const Crossing crossing = find_crossing(kBinsPerThread, target, memory, [&](int bin) {
      return Mass{memory.high_bins[bin]} << 32 | memory.low_bins[bin];
    });
    low += static_cast<RankKey>(num_bins - 1 - crossing.index) << shift;
    target = crossing.needed;
    // Stop when every token in the bin is needed to reach the target. A bin of one token always is.
    Mass lightest = 1;
    if constexpr (!Order::kIsCount) lightest = vocabulary.mass(Order::value_in(low));
    if (crossing.mass - lightest < target) return max(low, RankKey{Order::bits(floor)} << 32);
    // Raising the floor lets the next pass reject most tokens with one comparison. If `low` holds
    // the bits of a NaN, fmaxf ignores it.
    floor = fmaxf(floor, Order::value_in(low));
  }
}

// Sorts tokens in global memory, the best first. In this form of the bitonic network every
// comparison has the same direction, so positions past the end can be skipped.
GRAFT_DEVICE void sort_best_first(ScoredToken* tokens, int count) {
  for (int run = 1; run < count; run *= 2) {
    for (int distance = run; distance > 0; distance /= 2) {
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < count; i += blockDim.x) {
        const int partner = i ^ (distance == run ? 2 * run - 1 : distance);
        if (partner < i || partner >= count) continue;
        const ScoredToken first = tokens[i];
        const ScoredToken second = tokens[partner];
        if (second.value > first.value || (second.value == first.value && second.id < first.id)) {
          tokens[i] = second;
          tokens[partner] = first;
        }
      }
    }
  }
  __syncthreads();
}

// Writes the `count` best tokens of a row in order. The whole block sees them on return.
GRAFT_DEVICE void list_best(const Vocabulary& vocabulary, const float* row, int count,
                            ScoredToken* out, SelectionMemory& memory) {
  if (threadIdx.x == 0) memory.num_collected = 0;
  const RankKey cut = select_best<ByLogit>(vocabulary, row, count, -infinity(), memory);
  const float floor = ByLogit::value_in(cut);
  vocabulary.for_each(row, [&](int id, float value) {
    if (value < floor || vocabulary.key(ordered_bits(value), id) < cut) return;
    out[atomicAdd(&memory.num_collected, 1)] = {id, value};
  });
  sort_best_first(out, count);
}

}  // namespace graft::cuda
