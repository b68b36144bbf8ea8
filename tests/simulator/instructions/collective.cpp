// Instructions in which lanes or warps work together: shuffles, votes, reductions and barriers.
#include <algorithm>

#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {
namespace {

// Each lane's member mask, which is the last operand. A lane must be among its own members.
const LaneMask* members_of(Warp& warp, const Instruction& instruction, LaneMask active) {
  const LaneMask* members = warp.operand(instruction, instruction.num_operands - 1);
  const LaneMask outsiders =
      active & lanes_where([&](int lane) { return (members[lane] & kLaneBits[lane]) == 0; });
  if (outsiders != 0) {
    throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the lane is not in its own member mask",
                first_lane(outsiders));
  }
  return members;
}

enum Shuffle { kShuffleUp, kShuffleDown, kButterfly, kIndexed };

// Operands: the value and whether its lane was in range, then a, b, c and the members.
// A lane that reads from one that takes no part gets a NaN.
template <Shuffle kKind>
void shuffle(Warp& warp, const Instruction& instruction, LaneMask active) {
  const LaneMask* members = members_of(warp, instruction, active);
  const Row values = *warp.operand<Row>(instruction, 2);
  const int32_t* distances = warp.operand<int32_t>(instruction, 3);
  const int32_t* limits = warp.operand<int32_t>(instruction, 4);
  int32_t sources[kWarpSize];
  const LaneMask in_range = lanes_where([&](int lane) {
    const int distance = distances[lane] & 31;
    const int segment = limits[lane] >> 8 & 31;
    const int bound = (lane & segment) | (limits[lane] & 31 & ~segment);
    const int source = kKind == kShuffleUp     ? lane - distance
                       : kKind == kShuffleDown ? lane + distance
                       : kKind == kButterfly   ? lane ^ distance
                                               : (lane & segment) | (distance & ~segment);
    const bool valid = kKind == kShuffleUp ? source >= bound : source <= bound;
    sources[lane] = valid ? source : lane;
    return valid;
  });
  write_lanes(warp.operand(instruction, 0), active, [&](int lane) {
    return values.lanes[sources[lane]] | (((members[lane] & active) >> sources[lane] & 1) - 1);
  });
  warp.set_predicate(instruction, 1, in_range, active);
}

void decode_shuffle(Decoder& decoder) {
  constexpr Handler kHandlers[] = {shuffle<kShuffleUp>, shuffle<kShuffleDown>, shuffle<kButterfly>,
                                   shuffle<kIndexed>};
  const Handler handler = kHandlers[decoder.require_one_of({"up", "down", "bfly", "idx"})];
  const Type type = decoder.take_type();
  const auto results = decoder.items(0);
  decoder
      .emit(
          handler,
          {decoder.destination(results[0], type),
           results.size() > 1 ? decoder.destination(results[1], kPred) : decoder.temporary(kPred)},
          {decoder.source(1, type), decoder.source(2, kB32), decoder.source(3, kB32),
           decoder.source(4, kB32)})
      .flow = Flow::kMembers;
}

enum Vote { kAllVote, kAnyVotes, kUniform, kBallot };

void vote(Warp& warp, const Instruction& instruction, LaneMask active) {
  const LaneMask* members = members_of(warp, instruction, active);
  const LaneMask ayes = *warp.operand(instruction, 1) & active;
  if (instruction.mode == kBallot) {
    return write_lanes(warp.operand(instruction, 0), active,
                       [&](int lane) { return ayes & members[lane]; });
  }
  const LaneMask all = lanes_where([&](int lane) { return (members[lane] & active & ~ayes) == 0; });
  const LaneMask any = lanes_where([&](int lane) { return (members[lane] & ayes) != 0; });
  warp.set_predicate(instruction, 0,
                     instruction.mode == kAllVote    ? all
                     : instruction.mode == kAnyVotes ? any
                                                     : all | ~any,
                     active);
}

// Operands: the matching lanes and whether all match, then the value and the members.
// The mode is 1 for match.all.
template <typename T>
void match(Warp& warp, const Instruction& instruction, LaneMask active) {
  const LaneMask* members = members_of(warp, instruction, active);
  const T* values = warp.operand<T>(instruction, 2);
  Row results{};
  LaneMask unanimous = 0;
  for_each_lane(active, [&](int lane) {
    const LaneMask group = members[lane] & active;
    const LaneMask equal =
        group & lanes_where([&](int other) { return values[other] == values[lane]; });
    if (equal == group) unanimous |= 1U << lane;
    results.lanes[lane] = instruction.mode == 0 || equal == group ? equal : 0;
  });
  blend32(warp.operand(instruction, 0), results.lanes, active);
  warp.set_predicate(instruction, 1, unanimous, active);
}

enum Reduction { kSum, kLeast, kGreatest, kAndBits, kOrBits, kXorBits };

template <typename T>
T combine(uint32_t reduction, T a, T b) {
  if (reduction == kSum) return static_cast<T>(static_cast<uint32_t>(a) + static_cast<uint32_t>(b));
  if (reduction == kLeast) return std::min(a, b);
  if (reduction == kGreatest) return std::max(a, b);
  return reduction == kAndBits ? a & b : reduction == kOrBits ? a | b : a ^ b;
}

template <typename T>
void reduce(Warp& warp, const Instruction& instruction, LaneMask active) {
  const LaneMask* members = members_of(warp, instruction, active);
  const T* values = warp.operand<T>(instruction, 1);
  for (LaneMask left = active; left != 0;) {
    const LaneMask group = members[first_lane(left)] & left;
    T total = values[first_lane(group)];
    for_each_lane(group & (group - 1),
                  [&](int lane) { total = combine(instruction.mode, total, values[lane]); });
    write_lanes(warp.operand<T>(instruction, 0), group, [=](int) { return total; });
    left &= ~group;
  }
}

// vote, match and redux: "op d, a, members".
void decode_poll(Decoder& decoder) {
  const Type type = decoder.take_type();
  const auto results = decoder.items(0);
  const Reg members = decoder.source(2, kB32);
  DraftInstruction* emitted = nullptr;
  if (decoder.name() == "vote") {
    emitted =
        &decoder.emit(vote, {decoder.destination(0, type)}, {decoder.source(1, kPred), members},
                      decoder.require_one_of({"all", "any", "uni", "ballot"}));
  } else if (decoder.name() == "match") {
    emitted = &decoder.emit(
        type.bits == 64 ? match<uint64_t> : match<uint32_t>,
        {decoder.destination(results[0], kB32),
         results.size() > 1 ? decoder.destination(results[1], kPred) : decoder.temporary(kPred)},
        {decoder.source(1, type), members}, decoder.require_one_of({"any", "all"}));
  } else {
    if (!type.is_integer()) reject("unknown type");
    emitted = &decoder.emit(type.is_signed() ? reduce<int32_t> : reduce<uint32_t>,
                            {decoder.destination(0, type)}, {decoder.source(1, type), members},
                            decoder.require_one_of({"add", "min", "max", "and", "or", "xor"}));
  }
  emitted->flow = Flow::kMembers;
}

// Operands: the result of a reduction, the barrier, the number of threads, and each lane's vote.
void arrive(Warp& warp, const Instruction& instruction, LaneMask active) {
  const int lane = first_lane(active);
  warp.barrier = {&instruction, warp.operand(instruction, 1)[lane],
                  warp.operand(instruction, 2)[lane],
                  static_cast<BarrierWait::Reduction>(instruction.mode),
                  *warp.operand(instruction, 3) & active};
}

void decode_barrier(Decoder& decoder) {
  if (decoder.take("warp")) {
    decoder.require_one_of({"sync"});
    const Handler check = [](Warp& warp, const Instruction& instruction, LaneMask active) {
      members_of(warp, instruction, active);
      warp.block->shared.note_warp_barrier();
    };
    decoder.emit(check, {}, {decoder.source(0, kB32)}).flow = Flow::kMembers;
    return;
  }
  decoder.take("cta");
  decoder.take("aligned");
  const bool reduces = decoder.require_one_of({"sync", "red"}) == 1;
  const size_t at = reduces ? 1 : 0;
  const bool has_count = decoder.num_operands() > (reduces ? 3 : 1);
  const int reduction = reduces ? 1 + decoder.require_one_of({"popc", "and", "or"}) : 0;
  decoder
      .emit(arrive,
            {reduces ? decoder.destination(0, decoder.take_type()) : decoder.temporary(kPred)},
            {decoder.source(at, kB32),
             has_count ? decoder.source(at + 1, kB32) : decoder.constant(0, kB32),
             reduces ? decoder.source(decoder.num_operands() - 1, kPred)
                     : decoder.constant(0, kPred)},
            reduction)
      .flow = Flow::kBarrier;
}

// Operands: the chosen lane's number, whether a lane is that one, and the members. It takes the
// last lane, since code that counts on a lane is most likely to count on the first.
void elect(Warp& warp, const Instruction& instruction, LaneMask active) {
  members_of(warp, instruction, active);
  const LaneMask chosen = std::bit_floor(active);
  write_lanes(warp.operand(instruction, 0), active, [=](int) { return first_lane(chosen); });
  warp.set_predicate(instruction, 1, chosen, active);
}

void decode_elect(Decoder& decoder) {
  const auto results = decoder.items(0);
  const Reg lane =
      results[0].text == "_" ? decoder.temporary(kB32) : decoder.destination(results[0], kB32);
  decoder.emit(elect, {lane, decoder.destination(results.back(), kPred)}, {decoder.source(1, kB32)})
      .flow = Flow::kMembers;
}

void read_active_mask(Warp& warp, const Instruction& instruction, LaneMask active) {
  write_lanes(warp.operand(instruction, 0), active, [=](int) { return active; });
}

}  // namespace

void trap(Warp&, const Instruction&, LaneMask active) {
  throw Fault(CUDA_ERROR_LAUNCH_FAILED, "it ran into a trap", first_lane(active));
}

bool decode_collective(Decoder& decoder) {
  const std::string_view name = decoder.name();
  if (name == "shfl" && decoder.take("sync")) {
    decode_shuffle(decoder);
  } else if ((name == "vote" || name == "match" || name == "redux") && decoder.take("sync")) {
    decode_poll(decoder);
  } else if (name == "bar" || name == "barrier") {
    decode_barrier(decoder);
  } else if (name == "activemask") {
    decoder.emit(read_active_mask, {decoder.destination(0, decoder.take_type())}, {});
  } else if (name == "elect" && decoder.take("sync")) {
    decode_elect(decoder);
  } else if (name == "griddepcontrol") {
    if (decoder.require_one_of({"launch_dependents", "wait"}) == 0) return true;
    decoder.emit([](Warp& warp, const Instruction&, LaneMask) { warp.is_early = false; }, {}, {});
  } else if (name == "setmaxnreg") {
    decoder.require_one_of({"inc", "dec"});
    decoder.require_one_of({"sync"});
    decoder.require_one_of({"aligned"});
    decoder.take_type();
    decoder.literal(0);
  } else if (name == "trap") {
    decoder.emit(trap, {}, {});
  } else {
    return false;
  }
  return true;
}

}  // namespace graft::sim
