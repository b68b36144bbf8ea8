// setp, set and testp.
#include <limits>

#include "instructions/families.h"
#include "instructions/floats.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// A comparison holds for a set of these outcomes.
enum Outcome : uint32_t { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

uint32_t take_outcomes(Decoder& decoder) {
  // Each name's index is one less than its set of outcomes.
  const int index = decoder.take_one_of(
      {"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu", "gtu", "neu", "geu"});
  if (index >= 0) return index + 1;
  constexpr uint32_t kUnsigned[] = {kLess, kLess | kEqual, kGreater, kGreater | kEqual};
  return kUnsigned[decoder.require_one_of({"lo", "ls", "hi", "hs"})];
}

template <typename T>
Handler comparison_handler(uint32_t outcomes) {
  if constexpr (std::is_floating_point_v<T>) {
    return lanewise([](T a, T b, Mode wanted) {
      const uint32_t ordered = a < b ? kLess : a == b ? kEqual : kGreater;
      return ((std::isunordered(a, b) ? kUnordered : ordered) & wanted.value) != 0;
    });
  } else {
    if (outcomes == kLess) return lanewise([](T a, T b) { return a < b; });
    if (outcomes == kEqual) return lanewise([](T a, T b) { return a == b; });
    if (outcomes == kGreater) return lanewise([](T a, T b) { return a > b; });
    if (outcomes == (kLess | kEqual)) return lanewise([](T a, T b) { return a <= b; });
    if (outcomes == (kLess | kGreater)) return lanewise([](T a, T b) { return a != b; });
    if (outcomes == (kGreater | kEqual)) return lanewise([](T a, T b) { return a >= b; });
    return nullptr;
  }
}

// The comparison of operands 1 and 2, which may be combined with the predicate in operand 3.
class Comparison {
 public:
  Comparison(Decoder& decoder, Type type)
      : decoder_(decoder),
        type_(type),
        outcomes_(take_outcomes(decoder)),
        combination_(decoder.take_one_of({"and", "or", "xor"})),
        flush_(type == kF32 && decoder.take("ftz")) {}

  bool is_of_pairs() const { return type_.is_half() && type_.bits == 32; }

  // The second result is that of the upper halves of pairs, and otherwise the complement.
  void emit(Reg result, bool second) {
    const auto source = [&](size_t index) {
      const Reg value = float_source(decoder_, index, type_, flush_);
      return type_.is_half() ? widen_half(decoder_, value, type_.kind, second && is_of_pairs())
                             : value;
    };
    const uint32_t every_outcome = type_.is_integer() ? 7 : 15;
    const uint32_t outcomes = second && !is_of_pairs() ? outcomes_ ^ every_outcome : outcomes_;
    const auto choose = [&]<typename T>(T) { return comparison_handler<T>(outcomes); };
    const Handler handler = type_.is_integer() ? for_integer(type_, choose)
                                               : for_float(type_ == kF64 ? kF64 : kF32, choose);
    if (combination_ < 0) {
      decoder_.emit(handler, {result}, {source(1), source(2)}, outcomes);
      return;
    }
    const Reg compared = decoder_.compute(handler, kPred, {source(1), source(2)}, outcomes);
    decoder_.emit(lanewise([](bool a, bool b, Mode how) {
                    return how.value == 0 ? a && b : how.value == 1 ? a || b : a != b;
                  }),
                  {result}, {compared, decoder_.source(3, kPred)}, combination_);
  }

 private:
  Decoder& decoder_;
  Type type_;
  uint32_t outcomes_;
  int combination_;
  bool flush_;
};

void decode_setp(Decoder& decoder) {
  Comparison comparison(decoder, decoder.take_type());
  const auto results = decoder.items(0);
  if (results.size() == 1) return comparison.emit(decoder.destination(0, kPred), false);
  // The first result waits in a temporary, since it may also be the operand to combine with.
  const Reg first = decoder.temporary(kPred);
  comparison.emit(first, false);
  comparison.emit(decoder.destination(results[1], kPred), true);
  decoder.emit(copy_handler(kPred), {decoder.destination(results[0], kPred)}, {first});
}

// set writes 1.0 or all ones where the comparison holds.
void decode_set(Decoder& decoder) {
  const Type result = decoder.take_type();
  Comparison comparison(decoder, decoder.take_type());
  const Reg low = decoder.temporary(kPred);
  comparison.emit(low, false);
  Reg high = low;
  if (comparison.is_of_pairs()) comparison.emit(high = decoder.temporary(kPred), true);
  const uint32_t truth = result == kF32                 ? 0x3F800000
                         : result.kind == Type::kHalf   ? 0x3C003C00
                         : result.kind == Type::kBfloat ? 0x3F803F80
                                                        : ~0U;
  decoder.emit(lanewise([](bool lower, bool upper, Mode bits) {
                 return bits.value & ((lower ? 0xFFFFU : 0) | (upper ? 0xFFFF0000 : 0));
               }),
               {decoder.destination(0, result)}, {low, high}, truth);
}

void decode_testp(Decoder& decoder) {
  enum Class : uint32_t {
    kNormal = 1,
    kSubnormal = 2,
    kInfinite = 4,
    kNan = 8
  };  // Zero is normal.
  constexpr uint32_t kClasses[] = {
      kNormal | kSubnormal, kInfinite, kNormal | kSubnormal | kInfinite, kNan, kNormal, kSubnormal};
  const uint32_t wanted = kClasses[decoder.require_one_of(
      {"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  const Type type = decoder.take_type();
  const Handler handler = for_float(type, []<typename T>(T) {
    return lanewise([](T a, Mode classes) {
      const bool tiny = a != 0 && std::fabs(a) < std::numeric_limits<T>::min();
      const Class found = std::isnan(a)   ? kNan
                          : std::isinf(a) ? kInfinite
                          : tiny          ? kSubnormal
                                          : kNormal;
      return (found & classes.value) != 0;
    });
  });
  decoder.emit_simple(handler, kPred, type, 1, wanted);
}

}  // namespace

bool decode_comparison(Decoder& decoder) {
  if (decoder.name() == "setp") {
    decode_setp(decoder);
  } else if (decoder.name() == "set") {
    decode_set(decoder);
  } else if (decoder.name() == "testp") {
    decode_testp(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
