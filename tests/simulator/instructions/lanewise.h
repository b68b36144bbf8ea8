// Builds a warp-wide instruction handler from a function of one lane's values.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "machine/warp.h"

namespace graft::sim {

// As a table, this lets loops over a LaneMask vectorize.
inline constexpr std::array<LaneMask, kWarpSize> kLaneBits = [] {
  std::array<LaneMask, kWarpSize> bits{};
  for (int lane = 0; lane < kWarpSize; ++lane) bits[lane] = LaneMask{1} << lane;
  return bits;
}();

// How a lane stores a T.
template <typename T>
using Stored = std::conditional_t<(sizeof(T) < 4), uint32_t, T>;

// The lanes for which `test(lane)` holds.
template <typename Test>
[[gnu::always_inline]] inline LaneMask lanes_where(Test test) {
  LaneMask lanes = 0;
#pragma GCC unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) {
    lanes |= kLaneBits[lane] & -static_cast<LaneMask>(test(lane));
  }
  return lanes;
}

// Copies the active lanes, of 32 or 64 bits.
void blend32(void* to, const void* from, LaneMask active);
void blend64(void* to, const void* from, LaneMask active);

// Sets the active lanes of a register to `value(lane)`, which is evaluated for every lane. It may
// read the same lane of that register, but no other.
template <typename T, typename Value>
[[gnu::always_inline]] inline void write_lanes(T* to, LaneMask active, Value value) {
  alignas(32) T scratch[kWarpSize];
  T* results = active == kAllLanes ? to : scratch;
#pragma GCC ivdep
#pragma GCC unroll 4
  for (int lane = 0; lane < kWarpSize; ++lane) {
    results[lane] = value(lane);  // NOLINT(bugprone-signed-char-misuse): PTX extends the sign
  }
  if (active != kAllLanes) (sizeof(T) == 8 ? blend64 : blend32)(to, scratch, active);
}

// A function's parameter of this type receives the instruction's mode. It must come last.
struct Mode {
  uint32_t value;
};

namespace detail {

template <typename T>
struct Source {
  Source(Warp& warp, const Instruction& instruction, int index)
      : lanes(warp.operand<Stored<T>>(instruction, index)) {}
  T operator[](int lane) const { return static_cast<T>(lanes[lane]); }
  const Stored<T>* lanes;
};

template <>
struct Source<bool> {
  Source(Warp& warp, const Instruction& instruction, int index)
      : lanes(*warp.operand<LaneMask>(instruction, index)) {}
  bool operator[](int lane) const { return (lanes & kLaneBits[lane]) != 0; }
  LaneMask lanes;
};

template <>
struct Source<Mode> {
  Source(Warp&, const Instruction& instruction, int) : mode{instruction.mode} {}
  Mode operator[](int) const { return mode; }
  Mode mode;
};

template <typename Function, typename Result, typename... Sources>
[[gnu::always_inline]] inline void apply(Warp& warp, const Instruction& instruction,
                                         LaneMask active, Sources... sources) {
  const auto value = [=](int lane) { return Function{}(sources[lane]...); };
  if constexpr (std::is_same_v<Result, bool>) {
    warp.set_predicate(instruction, 0, lanes_where(value), active);
  } else {
    write_lanes(warp.operand<Stored<Result>>(instruction, 0), active, value);
  }
}

template <typename Function, typename Result, typename... Arguments, int... kIndices>
Handler make_handler(Result (Function::*)(Arguments...) const,
                     std::integer_sequence<int, kIndices...>) {
  return [](Warp& warp, const Instruction& instruction, LaneMask active) {
    apply<Function, Result>(warp, instruction, active,
                            Source<Arguments>(warp, instruction, kIndices + 1)...);
  };
}

template <typename Function, typename Result, typename... Arguments>
Handler make_handler(Result (Function::*call)(Arguments...) const) {
  return make_handler(call, std::make_integer_sequence<int, sizeof...(Arguments)>());
}

}  // namespace detail

// The handler of "op d, a, b, ..." for a lambda without captures. The lambda's signature gives the
// operands' types, with bool for a predicate. Inactive lanes are computed too, so it must not trap.
template <typename Function>
Handler lanewise(Function) {
  return detail::make_handler(&Function::operator());
}

// Calls `choose` with a value of the C++ type that matches `type`. Returns null unless `type` is an
// integer of 16, 32 or 64 bits.
template <typename Choose>
Handler for_integer(Type type, Choose choose) {
  if (!type.is_integer()) return nullptr;
  if (type.bits == 16) return type.is_signed() ? choose(int16_t{}) : choose(uint16_t{});
  if (type.bits == 32) return type.is_signed() ? choose(int32_t{}) : choose(uint32_t{});
  if (type.bits == 64) return type.is_signed() ? choose(int64_t{}) : choose(uint64_t{});
  return nullptr;
}

// Calls `choose` with a value of the unsigned type in which lanes store `type`.
template <typename Choose>
Handler for_storage(Type type, Choose choose) {
  return type.bits == 64 ? choose(uint64_t{}) : choose(uint32_t{});
}

template <typename Choose>
Handler for_float(Type type, Choose choose) {
  return type == kF32 ? choose(float{}) : type == kF64 ? choose(double{}) : nullptr;
}

}  // namespace graft::sim
