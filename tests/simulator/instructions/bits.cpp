// Logic, shifts and bit fields.
#include <algorithm>
#include <bit>
#include <functional>

#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

template <typename T>
constexpr uint32_t kBitsOf = sizeof(T) * 8;

template <typename Operation>
Handler logic(Type type) {
  if (type == kPred) {
    return [](Warp& warp, const Instruction& instruction, LaneMask active) {
      warp.set_predicate(instruction, 0,
                         Operation{}(*warp.operand(instruction, 1), *warp.operand(instruction, 2)),
                         active);
    };
  }
  return for_storage(type, []<typename T>(T) {
    return lanewise([](T a, T b) -> T { return Operation{}(a, b); });
  });
}

void decode_logic(Decoder& decoder) {
  const std::string_view name = decoder.name();
  const Type type = decoder.take_type();
  const Handler handler = name == "and"  ? logic<std::bit_and<>>(type)
                          : name == "or" ? logic<std::bit_or<>>(type)
                                         : logic<std::bit_xor<>>(type);
  decoder.emit(handler, {decoder.destination(0, type)},
               {decoder.source(1, type),
                name == "not" ? decoder.constant(~0ULL, type) : decoder.source(2, type)});
}

// Bit 4a + 2b + c of the table is the result for the bits a, b and c.
uint32_t look_up(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  const auto entry = [table](int index) { return -(table >> index & 1); };
  const auto pick = [](uint32_t bits, uint32_t zero, uint32_t one) {
    return zero ^ (bits & (zero ^ one));
  };
  return pick(a, pick(b, pick(c, entry(0), entry(1)), pick(c, entry(2), entry(3))),
              pick(b, pick(c, entry(4), entry(5)), pick(c, entry(6), entry(7))));
}

// Each nibble of `selector` picks one of the bytes of b:a, or with its top bit that byte's sign.
[[gnu::always_inline]] inline uint32_t permute(uint32_t a, uint32_t b, uint32_t selector) {
  const auto byte = [=](int index) {
    const uint32_t nibble = selector >> 4 * index;
    const uint32_t value = ((nibble & 4) != 0 ? b : a) >> (nibble & 3) * 8 & 0xFF;
    return ((nibble & 8) != 0 ? -(value >> 7) & 0xFF : value) << 8 * index;
  };
  return byte(0) | byte(1) | byte(2) | byte(3);
}

// A shift by the whole width or more is defined in PTX: it shifts everything out.
void decode_shift(Decoder& decoder) {
  const Type type = decoder.take_type();
  const Handler left = for_storage(type, []<typename T>(T) {
    return lanewise([](T a, uint32_t n) { return (a << (n % kBitsOf<T>)) & -T{n < kBitsOf<T>}; });
  });
  const Handler right = for_integer(type, []<typename T>(T) {
    return lanewise([](T a, uint32_t n) {
      const T shifted = static_cast<T>(a >> std::min(n, kBitsOf<T> - 1));
      return std::is_signed_v<T> || n < kBitsOf<T> ? shifted : T{0};
    });
  });
  decoder.emit(decoder.name() == "shl" ? left : right, {decoder.destination(0, type)},
               {decoder.source(1, type), decoder.source(2, kB32)});
}

void decode_funnel_shift(Decoder& decoder) {
  const bool left = decoder.require_one_of({"r", "l"}) == 1;
  const bool clamps = decoder.require_one_of({"wrap", "clamp"}) == 1;
  const Handler handler = lanewise([](uint32_t low, uint32_t high, uint32_t count, Mode mode) {
    const uint32_t n = (mode.value & 1) != 0 ? std::min(count, 32U) : count & 31;
    return static_cast<uint32_t>((uint64_t{high} << 32 | low) >> (mode.value >= 2 ? 32 - n : n));
  });
  decoder.emit_simple(handler, decoder.take_type(), kB32, 3, (left ? 2 : 0) + (clamps ? 1 : 0));
}

template <typename U>
U low_bits(uint32_t count) {
  return count >= kBitsOf<U> ? static_cast<U>(~U{0}) : static_cast<U>((U{1} << count) - 1);
}

template <typename T>
T extract_field(T a, uint32_t start, uint32_t length) {
  using U = std::make_unsigned_t<T>;
  const uint32_t top = kBitsOf<T> - 1;
  const U kept = low_bits<U>(std::min(length, kBitsOf<T> - std::min(start, kBitsOf<T>)));
  const U field = static_cast<U>(a) >> std::min(start, top) & kept;
  if (!std::is_signed_v<T> || length == 0) return static_cast<T>(field);
  return static_cast<T>((a >> std::min(start + length - 1, top) & 1) != 0 ? field | ~kept : field);
}

void decode_field(Decoder& decoder) {
  const Type type = decoder.take_type();
  std::vector<Reg> sources{decoder.source(1, type)};
  const bool inserts = decoder.name() == "bfi";
  if (inserts) sources.push_back(decoder.source(2, type));
  for (int count = 0; count < 2; ++count) {
    sources.push_back(decoder.source(sources.size() + 1, kB32));
  }
  const Handler insert = for_storage(type, []<typename T>(T) {
    return lanewise([](T field, T base, uint8_t start, uint8_t length) {
      if (start >= kBitsOf<T>) return base;
      const T mask = low_bits<T>(length) << start;
      return (base & ~mask) | (field << start & mask);
    });
  });
  const Handler extract = for_integer(type, []<typename T>(T) {
    return lanewise(
        [](T a, uint8_t start, uint8_t length) { return extract_field(a, start, length); });
  });
  decoder.emit(inserts ? insert : extract, {decoder.destination(0, type)}, sources);
}

void decode_scan(Decoder& decoder) {
  const std::string_view name = decoder.name();
  const Type type = decoder.take_type();
  const bool as_shift = name == "bfind" && decoder.take("shiftamt");
  const Handler handler = for_storage(type, [&]<typename T>(T) {
    if (name == "popc") return lanewise([](T a) -> uint32_t { return std::popcount(a); });
    if (name == "clz") return lanewise([](T a) -> uint32_t { return std::countl_zero(a); });
    if (name == "brev") {
      return lanewise([](T a) {
        T reversed = 0;
        for (uint32_t bit = 0; bit < kBitsOf<T>; ++bit) reversed = reversed << 1 | (a >> bit & 1);
        return reversed;
      });
    }
    return lanewise([](T a, Mode mode) -> uint32_t {
      const bool negative = (mode.value & 1) != 0 && a >> (kBitsOf<T> - 1) != 0;
      const uint32_t zeros = std::countl_zero(negative ? ~a : a);
      return zeros == kBitsOf<T> ? ~0U : mode.value >= 2 ? zeros : kBitsOf<T> - 1 - zeros;
    });
  });
  decoder.emit_simple(handler, name == "brev" ? type : kB32, type, 1,
                      (as_shift ? 2 : 0) + (type.is_signed() ? 1 : 0));
}

}  // namespace

bool decode_bits(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "and" || name == "or" || name == "xor" || name == "not") {
    decode_logic(decoder);
  } else if (name == "shl" || name == "shr") {
    decode_shift(decoder);
  } else if (name == "shf") {
    decode_funnel_shift(decoder);
  } else if (name == "bfe" || name == "bfi") {
    decode_field(decoder);
  } else if (name == "popc" || name == "clz" || name == "brev" || name == "bfind") {
    decode_scan(decoder);
  } else if (name == "bmsk" && decoder.take("clamp")) {
    decoder.emit_simple(lanewise([](uint32_t start, uint32_t length) {
                          return start < 32 ? low_bits<uint32_t>(length) << start : 0;
                        }),
                        decoder.take_type(), kB32, 2);
  } else if (name == "lop3") {
    decoder.emit_simple(lanewise([](uint32_t a, uint32_t b, uint32_t c, Mode table) {
                          return look_up(a, b, c, table.value);
                        }),
                        decoder.take_type(), kB32, 3, decoder.literal(4));
  } else if (name == "prmt") {
    decoder.emit_simple(
        lanewise([](uint32_t a, uint32_t b, uint32_t c) { return permute(a, b, c); }),
        decoder.take_type(), kB32, 3);
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
