// Ordinary C++ that both nvcc and the host's compiler translate. The simulator must agree with the
// host, bit for bit. NVIDIA's headers have their own host code for conversions to 16-bit floats.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define PORTABLE __host__ __device__
#define NOT_INLINED __noinline__
#else
#define PORTABLE
#define NOT_INLINED
#endif

namespace graft::sim {

inline constexpr int kMaxResults = 256;

template <typename To, typename From>
PORTABLE To bits_as(From from) {
  To to{};
  memcpy(static_cast<void*>(&to), &from, sizeof to < sizeof from ? sizeof to : sizeof from);
  return to;
}

struct Results {
  template <typename... T>
  PORTABLE void add(T... values) {
    ((*next++ = encode(values)), ...);
  }

  // Host and device give NaNs different payloads.
  template <typename T>
  PORTABLE static uint64_t encode(T value) {
    if constexpr (std::is_integral_v<T>) {
      return static_cast<uint64_t>(value);
    } else {
      return std::isnan(static_cast<float>(value)) ? ~0ULL : bits_as<uint64_t>(value);
    }
  }

  uint64_t* next;
};

template <typename T>
PORTABLE void add_integers(Results& results, T a, T b) {
  using U = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const int shift = b & (sizeof(T) * 8 - 1);
  const T divisor = b == 0 || b == T(-1) ? 3 : b;
  results.add(T(U(a) + U(b)), T(U(a) - U(b)), T(U(a) * U(b)), T(a / divisor), T(a % divisor),
              T(a / 7), T(a >> shift), T(U(a) << shift), T(~a & b), T(a >> 3 & 15), a < b ? a : b,
              a >= b, static_cast<float>(a), static_cast<double>(a));
}

template <typename T>
PORTABLE void add_floats(Results& results, T a, T b) {
  const T small = std::fabs(a) < T(2e9) ? a : 0;
  results.add(a + b, a - b, a * b, a / b, 1 / a, std::fma(a, b, -a), std::sqrt(a), std::floor(a),
              std::ceil(a), std::trunc(a), std::rint(a), std::round(a), std::copysign(a, b), a < b,
              !(a <= b), a != b, static_cast<bool>(std::isinf(a)), static_cast<int32_t>(small),
              static_cast<int64_t>(small * 1024), static_cast<uint32_t>(std::fabs(small)),
              static_cast<float>(a), static_cast<double>(a));
}

PORTABLE inline void add_halves(Results& results, float x, __half a, __half b) {
  results.add(__float2half_rn(x), __float2half_rz(x), __float2half_rd(x), __float2half_ru(x),
              __float2bfloat16_rn(x), __float2bfloat16_rz(x), __half2float(a),
              __high2half(__floats2half2_rn(1, x)), __int2half_rn(bits_as<int16_t>(a) * 3),
              __half2int_rz(a), __hmul_rn(a, b), __hadd_rn(a, b), __hlt(a, b),
              __high2half(__hsub2_rn(__halves2half2(b, a), __halves2half2(a, b))),
              __bfloat162float(bits_as<__nv_bfloat16>(a)));
}

struct Pair {
  uint32_t steps;
  uint64_t value;
};

// Exercises divergence: lanes leave this loop in different iterations and by different exits.
PORTABLE NOT_INLINED inline Pair wander(Pair start) {
  Pair state = start;
  for (; state.value % 11 != 0 && state.steps < 40; ++state.steps) {
    switch (state.value % 7) {
      case 0:
        state.value = state.value * 3 + 1;
        break;
      case 1:
        state.value >>= 1;
        continue;
      case 2:
        state.value ^= state.value << 13;
        break;
      case 3:
        return state;
      case 4:
        state.value += start.value;
        break;
      default:
        state.value = ~state.value / 5;
    }
    state.value += state.steps;
  }
  return state;
}

PORTABLE inline void compute(uint64_t a, uint64_t b, uint64_t* out) {
  Results results{out};
  add_integers<int8_t>(results, a, b);
  add_integers<uint8_t>(results, a, b);
  add_integers<int16_t>(results, a, b);
  add_integers<uint16_t>(results, a, b);
  add_integers<int32_t>(results, a, b);
  add_integers<uint32_t>(results, a, b);
  add_integers<int64_t>(results, a, b);
  add_integers<uint64_t>(results, a, b);
  const __uint128_t wide = __uint128_t{a} * b + (__uint128_t{b} << 64 | a);
  results.add(static_cast<uint64_t>(wide), static_cast<uint64_t>(wide >> 64), a << 13 | a >> 51,
              int64_t{bits_as<int32_t>(a)} * bits_as<int32_t>(b));
  add_floats(results, bits_as<float>(a), bits_as<float>(b));
  add_floats(results, bits_as<double>(a), bits_as<double>(b));
  add_halves(results, bits_as<float>(a), bits_as<__half>(a), bits_as<__half>(b));

  int8_t table[16];
  for (int i = 0; i < 16; ++i) table[i] = static_cast<int8_t>(a >> 4 * i);
  const Pair end = wander({0, a ^ b});
  results.add(table[b % 16], end.steps, end.value, wander({30, b}).value);
}

}  // namespace graft::sim
