// cvt. Rare forms are made from several steps, each of which is exact except the last.
#include <algorithm>
#include <limits>

#include "instructions/families.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// As for_integer, with the bytes that only cvt knows.
template <typename Choose>
Handler for_any_integer(Type type, Choose choose) {
  if (type.bits == 8) return type.is_signed() ? choose(int8_t{}) : choose(uint8_t{});
  return for_integer(type, choose);
}

// Extends an integer source to the 32 or 64 bits in which it is stored, and updates `type`.
Reg integer_source(Decoder& decoder, Type& type) {
  const Reg value = decoder.source(1, type);
  if (type.bits >= 32) return value;
  const Handler extend = for_any_integer(type, []<typename T>(T) -> Handler {
    if constexpr (sizeof(T) < 4) return lanewise([](T a) { return a; });
    return nullptr;
  });
  type.bits = 32;
  return decoder.compute(extend, type, {value});
}

// Calls `choose` with a value of the type that integer_source() has left.
template <typename Choose>
Handler for_extended(Type type, Choose choose) {
  if (type.bits == 64) return type.is_signed() ? choose(int64_t{}) : choose(uint64_t{});
  return type.is_signed() ? choose(int32_t{}) : choose(uint32_t{});
}

void integer_to_integer(Decoder& decoder, Type to, Type from) {
  Reg value = integer_source(decoder, from);
  if (decoder.take("sat")) {
    const Handler clamp = for_extended(from, []<typename T>(T) {
      return lanewise([](T a, T least, T most) { return std::clamp(a, least, most); });
    });
    const auto most = [](Type type) {
      return ~0ULL >> (64 - type.bits + (type.is_signed() ? 1 : 0));
    };
    const uint64_t upper = std::min(most(to), most(from));
    const uint64_t lower = to.is_signed() && from.is_signed() ? ~upper : 0;
    value = decoder.compute(clamp, from,
                            {value, decoder.constant(lower, from), decoder.constant(upper, from)});
  }
  const Handler handler = for_extended(from, [&]<typename From>(From) {
    return for_any_integer(
        to, []<typename To>(To) { return lanewise([](From a) { return static_cast<To>(a); }); });
  });
  decoder.emit(handler, {decoder.destination(0, to)}, {value});
}

template <typename T>
Handler round_to_whole_handler(int rounding) {
  if (rounding == kNearest) return lanewise([](T a) { return canonical(std::nearbyint(a)); });
  if (rounding == kTowardZero) return lanewise([](T a) { return canonical(std::trunc(a)); });
  if (rounding == kDown) return lanewise([](T a) { return canonical(std::floor(a)); });
  return lanewise([](T a) { return canonical(std::ceil(a)); });
}

// Values out of range saturate. NaN gives 0, or the top bit alone if either type has 64 bits.
template <typename To, typename From>
To whole_to_integer(From a) {
  using Limits = std::numeric_limits<To>;
  if (std::isnan(a)) {
    return sizeof(To) == 8 || sizeof(From) == 8 ? static_cast<To>(1ULL << (sizeof(To) * 8 - 1)) : 0;
  }
  if (a >= static_cast<From>(Limits::max())) return Limits::max();
  return a <= static_cast<From>(Limits::min()) ? Limits::min() : static_cast<To>(a);
}

// Operands: the result, then the sources of its upper and lower halves. Rounds to nearest.
void pack_halves(Warp& warp, const Instruction& instruction, LaneMask active) {
  uint16_t halves[2][kWarpSize];
  for (int index = 0; index < 2; ++index) {
    narrow_to_halves(warp.operand<float>(instruction, index + 1), halves[index], kWarpSize,
                     instruction.mode == Type::kBfloat);
  }
  write_lanes(warp.operand(instruction, 0), active,
              [&](int lane) { return uint32_t{halves[0][lane]} << 16 | halves[1][lane]; });
}

Reg to_double(Decoder& decoder, Reg value, Type from) {
  if (from == kF64) return value;
  const auto choose = []<typename T>(T) {
    return lanewise([](T a) { return static_cast<double>(a); });
  };
  return decoder.compute(from == kF32 ? choose(float{}) : for_extended(from, choose), kF64,
                         {value});
}

// `lower` is the value itself, and `upper` the other member of a pair.
void emit_to_half(Decoder& decoder, Type to, Type from, Reg upper, Reg lower, Rounding rounding) {
  const Reg result = decoder.destination(0, to);
  if (from == kF32 && rounding <= kNearest) {
    decoder.emit(pack_halves, {result}, {upper, lower}, to.kind);
    return;
  }
  const Handler handler = lanewise([](double high, double low, Mode mode) {
    const auto kind = static_cast<Type::Kind>(mode.value >> 2);
    const auto direction = static_cast<Rounding>(mode.value & 3);
    return uint32_t{round_to_half(high, kind, direction)} << 16 |
           round_to_half(low, kind, direction);
  });
  decoder.emit(handler, {result},
               {to_double(decoder, upper, from), to_double(decoder, lower, from)},
               to.kind << 2 | std::max(rounding, kNearest));
}

void integer_to_float(Decoder& decoder, Type to, Type from) {
  const Reg value = integer_source(decoder, from);
  const Rounding rounding = take_rounding(decoder);
  if (to.is_half()) return emit_to_half(decoder, to, from, value, value, rounding);
  const Handler handler = for_extended(from, [&]<typename From>(From) {
    return for_float(
        to, []<typename To>(To) { return lanewise([](From a) { return static_cast<To>(a); }); });
  });
  emit_float(decoder, handler, to, {value}, rounding, false, to == kF32 && decoder.take("sat"));
}

void float_to_half(Decoder& decoder, Type to, Type from, Reg first) {
  Reg sources[2] = {first, to.bits == 32 ? decoder.source(2, from) : first};
  const bool relu = from == kF32 && decoder.take("relu");
  const bool finite = from == kF32 && decoder.take("satfinite");
  if (relu || finite) {
    const float largest = to.kind == Type::kHalf ? 65504.0F : 0x1.FEp127F;
    const float most = finite ? largest : std::numeric_limits<float>::infinity();
    const auto constant = [&](float x) {
      return decoder.constant(std::bit_cast<uint32_t>(x), kF32);
    };
    for (Reg& source : sources) {
      source = decoder.compute(lanewise([](float a, float low, float high) {
                                 return a <= low ? low : a > high ? high : a;
                               }),
                               kF32, {source, constant(relu ? 0.0F : -most), constant(most)});
    }
  }
  emit_to_half(decoder, to, from, sources[0], sources[1], take_rounding(decoder));
}

void from_float(Decoder& decoder, Type to, Type from) {
  const bool flush = decoder.take("ftz");
  Reg value = float_source(decoder, 1, from, flush);
  if (from.is_half()) {
    value = widen_half(decoder, value, from.kind);
    from = kF32;
  }
  if (const int whole = decoder.take_one_of({"rni", "rzi", "rmi", "rpi"}); whole >= 0) {
    value = decoder.compute(
        for_float(from, [&]<typename T>(T) { return round_to_whole_handler<T>(whole); }), from,
        {value});
  }
  if (to.is_half()) return float_to_half(decoder, to, from, value);
  if (to.is_integer()) {
    decoder.take("sat");
    const Handler handler = for_float(from, [&]<typename From>(From) {
      return for_any_integer(to, []<typename To>(To) {
        return lanewise([](From a) { return whole_to_integer<To>(a); });
      });
    });
    decoder.emit(handler, {decoder.destination(0, to)}, {value});
    return;
  }
  const Handler handler = for_float(from, [&]<typename From>(From) {
    return for_float(to, []<typename To>(To) {
      return lanewise([](From a) { return canonical(static_cast<To>(a)); });
    });
  });
  emit_float(decoder, handler, to, {value}, take_rounding(decoder), flush,
             to == kF32 && decoder.take("sat"));
}

}  // namespace

bool decode_conversion(Decoder& decoder) {
  if (decoder.name() != "cvt") return false;
  const Type to = decoder.take_type();
  const Type from = decoder.take_type();
  if (!from.is_integer()) {
    from_float(decoder, to, from);
  } else if (to.is_integer()) {
    integer_to_integer(decoder, to, from);
  } else {
    integer_to_float(decoder, to, from);
  }
  return true;
}

}  // namespace graft::sim
