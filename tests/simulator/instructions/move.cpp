// mov, selp, cvta and the special registers.
#include "instructions/addressing.h"
#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// The handler of a special register whose value is `Value{}(warp, lane, axis)`.
template <typename Value>
Handler special(Value) {
  return [](Warp& warp, const Instruction& instruction, LaneMask active) {
    const uint32_t axis = instruction.mode;
    write_lanes(warp.operand(instruction, 0), active,
                [&](int lane) -> uint32_t { return Value{}(warp, lane, axis); });
  };
}

Handler special_handler(std::string_view name) {
  static const std::pair<std::string_view, Handler> kHandlers[] = {
      {"%tid",
       special([](Warp& w, int lane, int axis) { return w.thread_index[axis].lanes[lane]; })},
      {"%ntid", special([](Warp& w, int, int axis) { return w.block->size[axis]; })},
      {"%ctaid", special([](Warp& w, int, int axis) { return w.block->index[axis]; })},
      {"%nctaid", special([](Warp& w, int, int axis) { return w.block->grid_size[axis]; })},
      {"%laneid", special([](Warp&, int lane, int) { return lane; })},
      {"%warpid", special([](Warp& w, int, int) { return w.index; })},
      {"%lanemask_eq", special([](Warp&, int lane, int) { return 1U << lane; })},
      {"%lanemask_lt", special([](Warp&, int lane, int) { return (1U << lane) - 1; })},
      {"%lanemask_le", special([](Warp&, int lane, int) { return (2U << lane) - 1; })},
      {"%lanemask_gt", special([](Warp&, int lane, int) { return -(2U << lane); })},
      {"%lanemask_ge", special([](Warp&, int lane, int) { return -(1U << lane); })},
      {"%dynamic_smem_size",
       special([](Warp& w, int, int) { return w.block->dynamic_shared_bytes; })},
  };
  for (const auto& [known, handler] : kHandlers) {
    if (name == known) return handler;
  }
  reject("unknown name '", name, "'");
}

// mov d, {a, b, ...}, where the first part is the least significant.
void decode_pack(Decoder& decoder, Type type) {
  const auto items = decoder.items(1);
  const Type part{Type::kBits, type.bits / static_cast<int>(items.size())};
  std::vector<Reg> parts;
  for (const Operand& item : items) parts.push_back(decoder.source(item, part));
  const Handler pack = for_storage(type, [&]<typename T>(T) -> Handler {
    if (parts.size() == 2) {
      return lanewise([](uint32_t low, uint32_t high, Mode bits) {
        return (low & ((T{1} << bits.value) - 1)) | T{high} << bits.value;
      });
    }
    if (parts.size() != 4) return nullptr;
    return lanewise([](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
      constexpr int kBits = sizeof(T) * 2;
      constexpr T kMask = (1 << kBits) - 1;
      return (a & kMask) | (b & kMask) << kBits | (c & kMask) << 2 * kBits | T{d} << 3 * kBits;
    });
  });
  decoder.emit(pack, {decoder.destination(0, type)}, parts, part.bits);
}

void decode_unpack(Decoder& decoder, Type type) {
  const auto items = decoder.items(0);
  const Type part{Type::kBits, type.bits / static_cast<int>(items.size())};
  const Reg whole = decoder.source(1, type);
  const Handler extract = for_storage(type, []<typename T>(T) {
    return lanewise([](T a, Mode shift) { return static_cast<uint32_t>(a >> shift.value); });
  });
  for (size_t index = 0; index < items.size(); ++index) {
    decoder.emit(extract, {decoder.destination(items[index], part)}, {whole}, index * part.bits);
  }
}

void decode_cvta(Decoder& decoder) {
  const bool to_space = decoder.take("to");
  const uint64_t window = generic_window(decoder.take_space());
  if (decoder.take_type().bits != 64) reject("unknown form: generic addresses have 64 bits");
  decoder.emit(lanewise([](uint64_t a, uint64_t b) { return a + b; }),
               {decoder.destination(0, kB64)},
               {decoder.source(1, kB64), decoder.constant(to_space ? -window : window, kB64)});
}

}  // namespace

Handler copy_handler(Type type) {
  if (type == kPred) {
    return [](Warp& warp, const Instruction& instruction, LaneMask active) {
      warp.set_predicate(instruction, 0, *warp.operand(instruction, 1), active);
    };
  }
  return for_storage(type, []<typename T>(T) { return lanewise([](T a) { return a; }); });
}

Reg read_special_register(Decoder& decoder, std::string_view name) {
  const bool has_axis = name.ends_with(".x") || name.ends_with(".y") || name.ends_with(".z");
  return decoder.compute(special_handler(name.substr(0, name.size() - (has_axis ? 2 : 0))), kB32,
                         {}, has_axis ? name.back() - 'x' : 0);
}

bool decode_move(Decoder& decoder) {
  if (decoder.name() == "mov") {
    const Type type = decoder.take_type();
    if (decoder.items(1).size() > 1) {
      decode_pack(decoder, type);
    } else if (decoder.items(0).size() > 1) {
      decode_unpack(decoder, type);
    } else {
      decoder.emit_simple(copy_handler(type), type, type, 1);
    }
  } else if (decoder.name() == "selp") {
    const Type type = decoder.take_type();
    const Handler select = for_storage(type, []<typename T>(T) {
      return lanewise([](T a, T b, bool first) { return first ? a : b; });
    });
    decoder.emit(select, {decoder.destination(0, type)},
                 {decoder.source(1, type), decoder.source(2, type), decoder.source(3, kPred)});
  } else if (decoder.name() == "cvta") {
    decode_cvta(decoder);
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
