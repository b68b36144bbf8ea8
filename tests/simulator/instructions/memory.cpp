// Loads, stores and atomic operations. Blocks run one after another, so global memory is always
// coherent. Fences and the modifiers for ordering matter only to the checks for races.
#include <algorithm>
#include <cstring>

#include "instructions/addressing.h"
#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// Calls `note(shared memory, address, lane)` for the lanes that need a check for races.
template <typename Note>
void check_races(Warp& warp, const Places& places, Note note) {
  SharedMemory& shared = warp.block->shared;
  if (places.shared == 0 || !shared.checks_races()) return;
  const uint8_t* start = shared.at(0);
  for_each_lane(places.shared, [&](int lane) {
    note(shared, static_cast<uint32_t>(places.bytes[lane] - start), lane);
  });
}

// The mode is the kind of Access.
template <typename T, int kCount>
void load(Warp& warp, const Instruction& instruction, LaneMask active) {
  constexpr int kBytes = sizeof(T) * kCount;
  Places places;
  locate(warp, instruction, active, kBytes, static_cast<Access>(instruction.mode), places);
  check_races(warp, places, [&](SharedMemory& shared, uint32_t address, int lane) {
    shared.note_read<kBytes>(address, warp.index, lane);
  });
  Stored<T>* results[kCount];
  for (int i = 0; i < kCount; ++i) results[i] = warp.operand<Stored<T>>(instruction, i);
  const auto load_lane = [&](int lane) {
    const T* values = reinterpret_cast<const T*>(places.bytes[lane]);
    for (int i = 0; i < kCount; ++i) results[i][lane] = static_cast<Stored<T>>(values[i]);
  };
  if (active != kAllLanes) return for_each_lane(active, load_lane);
#pragma GCC unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane) load_lane(lane);
}

// A kernel parameter at a fixed offset, which every lane reads alike.
template <typename T, int kCount>
void load_parameter(Warp& warp, const Instruction& instruction, LaneMask active) {
  const std::span<uint8_t> parameters = warp.block->parameters;
  check_access("parameter", instruction.offset, sizeof(T) * kCount, parameters.size(), -1);
  for (int i = 0; i < kCount; ++i) {
    const T value = reinterpret_cast<const T*>(&parameters[instruction.offset])[i];
    write_lanes(warp.operand<Stored<T>>(instruction, i), active, [=](int) { return value; });
  }
}

template <typename T, int kCount>
void store(Warp& warp, const Instruction& instruction, LaneMask active) {
  constexpr int kBytes = sizeof(T) * kCount;
  Places places;
  locate(warp, instruction, active, kBytes, Access::kStore, places);
  T values[kWarpSize][kCount];
  for (int i = 0; i < kCount; ++i) {
    const Stored<T>* source = warp.operand<Stored<T>>(instruction, i + 1);
    for (int lane = 0; lane < kWarpSize; ++lane) values[lane][i] = static_cast<T>(source[lane]);
  }
  check_races(warp, places, [&](SharedMemory& shared, uint32_t address, int lane) {
    shared.note_write<kBytes>(address, values[lane], warp.index, lane);
  });
  for_each_lane(places.contested, [&](int lane) {
    if (std::memcmp(places.bytes[lane], values[lane], kBytes) == 0) return;
    throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                "its write to global memory races with another warp's write of a different value",
                lane);
  });
  for_each_lane(active, [&](int lane) { std::memcpy(places.bytes[lane], values[lane], kBytes); });
}

// Calls `choose` with an element, and with their number as a constant.
template <typename T, typename Choose>
Handler for_count(size_t count, Choose choose) {
  if (count == 1) return choose(T{}, std::integral_constant<int, 1>());
  if (count == 2) return choose(T{}, std::integral_constant<int, 2>());
  if constexpr (sizeof(T) < 8) {
    if (count == 4) return choose(T{}, std::integral_constant<int, 4>());
  }
  return nullptr;
}

template <typename Choose>
Handler for_vector(int bits, size_t count, Choose choose) {
  if (bits == 8) return for_count<uint8_t>(count, choose);
  if (bits == 16) return for_count<uint16_t>(count, choose);
  return bits == 32 ? for_count<uint32_t>(count, choose) : for_count<uint64_t>(count, choose);
}

void emit_device_fence(Decoder& decoder) {
  const Handler fence = [](Warp& warp, const Instruction&, LaneMask) {
    if (warp.block->global_races != nullptr) warp.block->global_races->note_fence();
  };
  decoder.emit(fence, {}, {});
}

// Returns whether the access is strong. One that releases gets its fence.
bool take_ordering(Decoder& decoder) {
  const bool beyond_block = decoder.take_one_of({"cta", "gpu", "sys"}) != 0;
  if (decoder.take_one_of({"release", "acq_rel"}) < 0) {
    return decoder.take_one_of({"weak", "volatile", "relaxed", "acquire"}) > 0;
  }
  if (beyond_block) emit_device_fence(decoder);
  return true;
}

// Takes what ld and st have in common, and returns the operands that hold the values.
std::span<const Operand> take_values(Decoder& decoder, size_t index) {
  decoder.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  if (decoder.take("L2::cache_hint")) decoder.operand(2);
  decoder.take_starting_with("L1::");
  decoder.take_starting_with("L2::");
  const size_t count = size_t{1} << (decoder.take_one_of({"v2", "v4"}) + 1);
  if (decoder.items(index).size() != count) reject("the vector has the wrong length");
  return decoder.items(index);
}

void decode_load(Decoder& decoder) {
  const Access access = decoder.take("nc")       ? Access::kNonCoherentLoad
                        : take_ordering(decoder) ? Access::kStrongLoad
                                                 : Access::kLoad;
  const Type type = decoder.take_type();
  const Address where = decoder.address(1, decoder.take_space());
  std::vector<Reg> results;
  for (const Operand& item : take_values(decoder, 0)) {
    results.push_back(decoder.destination(item, type));
  }
  const bool is_uniform =
      where.space == Space::kParam && decoder.info(where.base).role == VirtualRegister::kConstant;
  const Handler handler = for_vector(type.bits, results.size(), [&]<typename T>(T, auto count) {
    return is_uniform ? Handler{load_parameter<T, count()>} : Handler{load<T, count()>};
  });
  decoder.emit_access(handler, where, results, {}, static_cast<uint32_t>(access));
  if (!type.is_signed() || type.bits >= 32) return;
  for (const Reg result : results) {
    decoder.emit(type.bits == 8 ? lanewise([](int8_t a) { return a; })
                                : lanewise([](int16_t a) { return a; }),
                 {result}, {result});
  }
}

void decode_store(Decoder& decoder) {
  take_ordering(decoder);
  const Type type = decoder.take_type();
  std::vector<Reg> values;
  for (const Operand& item : take_values(decoder, 1)) values.push_back(decoder.source(item, type));
  const Handler handler = for_vector(type.bits, values.size(), []<typename T>(T, auto count) {
    return Handler{store<T, count()>};
  });
  decoder.emit_access(handler, decoder.address(0, decoder.take_space()), {}, values);
}

enum Atomic {
  kAdd,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kExchange,
  kIncrement,
  kDecrement,
  kCompareAndSwap
};

template <typename T>
T updated(Atomic operation, T old, T value, T replacement) {
  using U = std::make_unsigned_t<T>;
  switch (operation) {
    case kAdd:
      return static_cast<T>(static_cast<U>(old) + static_cast<U>(value));
    case kMin:
      return std::min(old, value);
    case kMax:
      return std::max(old, value);
    case kAnd:
      return old & value;
    case kOr:
      return old | value;
    case kXor:
      return old ^ value;
    case kExchange:
      return value;
    case kIncrement:
      return old >= value ? 0 : old + 1;
    case kDecrement:
      return old == 0 || old > value ? value : old - 1;
    default:
      return old == value ? replacement : old;
  }
}

// Operands: the old value, the address, the value, and the replacement of a cas. The lanes go from
// last to first, since code that counts on an order is most likely to count on the other.
template <typename T>
void atomic(Warp& warp, const Instruction& instruction, LaneMask active) {
  Places places;
  locate(warp, instruction, active, sizeof(T), Access::kAtomic, places);
  check_races(warp, places, [&](SharedMemory& shared, uint32_t address, int lane) {
    shared.note_atomic(address, sizeof(T), warp.index, lane);
  });
  for (int lane = kWarpSize - 1; lane >= 0; --lane) {
    if (!has_lane(active, lane)) continue;
    T& target = *reinterpret_cast<T*>(places.bytes[lane]);
    const T old = target;
    target = updated(static_cast<Atomic>(instruction.mode), old,
                     static_cast<T>(warp.operand<Stored<T>>(instruction, 2)[lane]),
                     static_cast<T>(warp.operand<Stored<T>>(instruction, 3)[lane]));
    warp.operand<Stored<T>>(instruction, 0)[lane] = static_cast<Stored<T>>(old);
  }
}

void decode_atomic(Decoder& decoder) {
  take_ordering(decoder);
  const Type type = decoder.take_type();
  if (!type.is_integer()) reject("a float atomic makes the result depend on the order of threads");
  const int operation = decoder.require_one_of(
      {"add", "min", "max", "and", "or", "xor", "exch", "inc", "dec", "cas"});
  const size_t at = decoder.name() == "atom" ? 1 : 0;
  const Reg value = decoder.source(at + 1, type);
  decoder.emit_access(for_integer(type, []<typename T>(T) { return Handler{atomic<T>}; }),
                      decoder.address(at, decoder.take_space()),
                      {at == 1 ? decoder.destination(0, type) : decoder.temporary(type)},
                      {value, operation == kCompareAndSwap ? decoder.source(at + 2, type) : value},
                      operation);
}

void decode_fence(Decoder& decoder) {
  if (decoder.take("proxy")) {
    decoder.require_one_of({"async"});
    decoder.take("shared::cta");
    const Handler fence = [](Warp& warp, const Instruction&, LaneMask) {
      warp.block->shared.note_proxy_fence(warp.index);
    };
    decoder.emit(fence, {}, {});
    return;
  }
  decoder.take_one_of({"sc", "acq_rel"});
  if (decoder.require_one_of({"cta", "gl", "gpu", "sys"}) > 0) emit_device_fence(decoder);
}

}  // namespace

bool decode_memory(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "ld" || name == "ldu") {
    decode_load(decoder);
  } else if (name == "st") {
    decode_store(decoder);
  } else if (name == "atom" || name == "red") {
    decode_atomic(decoder);
  } else if (name == "fence" || name == "membar") {
    decode_fence(decoder);
  } else if (name == "prefetch") {
    decoder.take_space();
    decoder.require_one_of({"L1", "L2", "L2::evict_last", "L2::evict_normal", "tensormap"});
    decoder.operand(0);
  } else if (name == "createpolicy") {
    decoder.take("fractional");
    decoder.take_starting_with("L2::");
    decoder.operand(decoder.num_operands() - 1);
    decoder.emit(copy_handler(kB64), {decoder.destination(0, decoder.take_type())},
                 {decoder.constant(0, kB64)});
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
