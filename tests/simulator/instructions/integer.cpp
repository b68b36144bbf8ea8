// Integer arithmetic.
#include <algorithm>

#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// The integer of twice T's width.
template <typename T>
using Twice = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, int32_t,
                       std::conditional_t<sizeof(T) == 4, int64_t, __int128_t>>,
    std::conditional_t<sizeof(T) == 2, uint32_t,
                       std::conditional_t<sizeof(T) == 4, uint64_t, __uint128_t>>>;

enum Product { kLow, kHigh, kWide };

Handler add_handler(Type type) {
  return for_storage(type, []<typename T>(T) { return lanewise([](T a, T b) { return a + b; }); });
}

Handler product_handler(Type type, int part) {
  if (part == kLow) {
    return for_storage(type,
                       []<typename T>(T) { return lanewise([](T a, T b) { return a * b; }); });
  }
  return for_integer(type, [&]<typename T>(T) -> Handler {
    if (part == kHigh) {
      return lanewise([](T a, T b) { return static_cast<T>(Twice<T>{a} * b >> sizeof(T) * 8); });
    }
    if constexpr (sizeof(T) < 8) return lanewise([](T a, T b) { return Twice<T>{a} * b; });
    return nullptr;
  });
}

// Operands: the result and the new carry, then a, b and the old carry. The mode is 1 to subtract.
template <typename T>
void add_with_carry(Warp& warp, const Instruction& instruction, LaneMask active) {
  for_each_lane(active, [&](int lane) {
    const Twice<T> a = warp.operand<T>(instruction, 2)[lane];
    const Twice<T> b =
        Twice<T>{warp.operand<T>(instruction, 3)[lane]} + (warp.operand(instruction, 4)[lane] & 1);
    const Twice<T> result = instruction.mode != 0 ? a - b : a + b;
    warp.operand<T>(instruction, 0)[lane] = static_cast<T>(result);
    warp.operand(instruction, 1)[lane] = static_cast<uint32_t>(result >> sizeof(T) * 8) & 1;
  });
}

// add, sub and the last step of mad, each of which may read the carry (addc) or set it (.cc).
void emit_sum(Decoder& decoder, Type type, Reg a, Reg b) {
  const bool subtracts = decoder.name().starts_with("sub");
  const bool reads_carry = decoder.name().ends_with('c');
  const bool sets_carry = decoder.take("cc");
  const Reg result = decoder.destination(0, type);
  if (reads_carry || sets_carry) {
    decoder.emit(type.bits == 64 ? add_with_carry<uint64_t> : add_with_carry<uint32_t>,
                 {result, sets_carry ? decoder.carry() : decoder.temporary(kB32)},
                 {a, b, reads_carry ? decoder.carry() : decoder.constant(0, kB32)}, subtracts);
    return;
  }
  const Handler subtract =
      for_storage(type, []<typename T>(T) { return lanewise([](T x, T y) { return x - y; }); });
  decoder.emit(subtracts ? subtract : add_handler(type), {result}, {a, b});
}

void decode_product(Decoder& decoder, Type type) {
  const int part = decoder.require_one_of({"lo", "hi", "wide"});
  const Type result{type.kind, part == kWide ? 2 * type.bits : type.bits};
  if (decoder.name() == "mul") {
    return decoder.emit_simple(product_handler(type, part), result, type, 2);
  }
  const Reg product = decoder.compute(product_handler(type, part), result,
                                      {decoder.source(1, type), decoder.source(2, type)});
  emit_sum(decoder, result, product, decoder.source(3, result));
}

template <typename T>
T negate(T a) {
  return static_cast<T>(0 - static_cast<std::make_unsigned_t<T>>(a));
}

// PTX leaves division by zero unspecified. Here it gives all ones.
template <typename T>
T divide(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? negate(a) : static_cast<T>(a / b);
}

template <typename T>
T remainder(T a, T b) {
  if (b == 0) return static_cast<T>(-1);
  return std::is_signed_v<T> && b == static_cast<T>(-1) ? T{0} : static_cast<T>(a % b);
}

template <typename T>
Handler plain_handler(std::string_view name) {
  if (name == "div") return lanewise([](T a, T b) { return divide(a, b); });
  if (name == "rem") return lanewise([](T a, T b) { return remainder(a, b); });
  if (name == "min") return lanewise([](T a, T b) { return a < b ? a : b; });
  if (name == "max") return lanewise([](T a, T b) { return a > b ? a : b; });
  if constexpr (std::is_signed_v<T>) {
    if (name == "neg") return lanewise([](T a) { return negate(a); });
    if (name == "abs") return lanewise([](T a) { return a < 0 ? negate(a) : a; });
  }
  return nullptr;
}

// The mode's two bits say whether the bytes of a and of b are signed.
uint32_t dot_bytes(uint32_t a, uint32_t b, uint32_t sum, uint32_t mode) {
  const auto byte = [](uint32_t word, int index, bool is_signed) -> int {
    const auto value = static_cast<uint8_t>(word >> 8 * index);
    return is_signed ? static_cast<int8_t>(value) : value;
  };
  for (int index = 0; index < 4; ++index) {
    sum += byte(a, index, (mode & 1) != 0) * byte(b, index, (mode & 2) != 0);
  }
  return sum;
}

}  // namespace

bool decode_integer(Decoder& decoder) {
  if (const auto type = decoder.last_type(); !type || !type->is_integer()) return false;
  const std::string_view name = decoder.name();
  const Type type = decoder.take_type();
  if (name == "add" || name == "sub" || name == "addc" || name == "subc") {
    emit_sum(decoder, type, decoder.source(1, type), decoder.source(2, type));
  } else if (name == "mul" || name == "mad" || name == "madc") {
    decode_product(decoder, type);
  } else if (name == "dp4a") {
    decoder.emit_simple(lanewise([](uint32_t a, uint32_t b, uint32_t c, Mode mode) {
                          return dot_bytes(a, b, c, mode.value);
                        }),
                        kB32, kB32, 3,
                        (type.is_signed() ? 1 : 0) + (decoder.take_type().is_signed() ? 2 : 0));
  } else {
    decoder.emit_simple(for_integer(type, [&]<typename T>(T) { return plain_handler<T>(name); }),
                        type, type, name == "neg" || name == "abs" ? 1 : 2);
  }
  return true;
}

}  // namespace graft::sim
