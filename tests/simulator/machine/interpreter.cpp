#include "machine/interpreter.h"

#include <algorithm>

#include "settings.h"

namespace graft::sim {
namespace {

void park(Warp& warp, uint32_t pc, LaneMask lanes, bool waiting = false) {
  if (lanes == 0) return;
  const auto place = std::ranges::lower_bound(warp.paths, pc, {}, &Warp::Path::pc);
  if (place != warp.paths.end() && place->pc == pc) {
    *place = {pc, place->lanes | lanes, false};
  } else {
    warp.paths.insert(place, {pc, lanes, waiting});
  }
}

// The live lanes that must be at a collective instruction before it can run.
LaneMask needed_lanes(Warp& warp, const Instruction& instruction, LaneMask active) {
  if (instruction.flow != Flow::kMembers) return warp.alive;
  const LaneMask* members = warp.operand(instruction, instruction.num_operands - 1);
  LaneMask needed = 0;
  for_each_lane(active, [&](int lane) { needed |= members[lane]; });
  return needed & warp.alive;
}

// When every path waits, the only way on is a __syncwarp() that they reach at different places.
void release_warp_barriers(Warp& warp, const Instruction* code) {
  for (Warp::Path& path : warp.paths) {
    if (code[path.pc].flow != Flow::kMembers || code[path.pc].num_written != 0) {
      throw located(Fault(CUDA_ERROR_LAUNCH_FAILED,
                          concat("deadlock: only lanes ", Hex{path.lanes},
                                 " reach this instruction, and it needs more"),
                          first_lane(path.lanes)),
                    warp, code[path.pc]);
    }
    path = {path.pc + 1, path.lanes, false};
  }
  warp.block->shared.note_warp_barrier();
}

// Runs `lanes` from `pc` until they branch apart, wait, exit, or reach another path at `stop`.
template <bool kProfile>
void run_path(Warp& warp, uint32_t pc, LaneMask lanes, uint32_t stop) {
  const Instruction* const code = warp.block->program->code.data();
  const Instruction* const end = code + stop;
  const uint8_t* const registers = warp.at<uint8_t>(0);
  const uint64_t max_branches = settings().max_branches;
  const Instruction* next = code + pc;
  const auto count = [&] {
    if constexpr (kProfile) ++warp.block->counts_of(*next).instructions;
  };
  try {
    while (next < end) {
      const Instruction& instruction = *next;
      const LaneMask guard = *reinterpret_cast<const LaneMask*>(registers + instruction.guard);
      const LaneMask active = lanes & (guard ^ instruction.guard_flip);
      if (instruction.flow == Flow::kNext || active == 0) [[likely]] {
        count();
        if (active != 0) instruction.run(warp, instruction, active);
        ++next;
        continue;
      }
      pc = static_cast<uint32_t>(next - code);
      if (instruction.flow == Flow::kBranch) {
        count();
        if (++warp.num_branches > max_branches) {
          throw Fault(CUDA_ERROR_LAUNCH_TIMEOUT,
                      "the loop seems endless. A kernel must not wait for another block or warp.");
        }
        if (active == warp.alive) {
          next = code + instruction.offset;
          continue;
        }
        park(warp, static_cast<uint32_t>(instruction.offset), active);
        return park(warp, pc + 1, lanes & ~active);
      }
      if (instruction.flow == Flow::kExit) {
        count();
        warp.alive &= ~active;
        for (Warp::Path& path : warp.paths) path.waiting = false;
        if (warp.alive == 0 && !warp.products.empty()) {
          throw Fault(CUDA_ERROR_LAUNCH_FAILED, "the warp exits before its wgmma has been awaited");
        }
        return park(warp, pc + 1, lanes & ~active);
      }
      if (lanes != warp.alive && (needed_lanes(warp, instruction, active) & ~lanes) != 0) {
        return park(warp, pc, lanes, true);
      }
      if (instruction.flow != Flow::kMembers &&
          active != (instruction.flow == Flow::kBarrier ? warp.alive : kAllLanes)) {
        throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION,
                    concat("it needs the whole warp, but only lanes ", Hex{active}, " run it"));
      }
      count();
      instruction.run(warp, instruction, active);
      ++next;
      if (instruction.flow == Flow::kBarrier) break;
    }
  } catch (const Fault& fault) {
    throw located(fault, warp, *next);
  }
  park(warp, static_cast<uint32_t>(next - code), lanes);
}

std::string describe(const Dim3& index) {
  return concat("(", index[0], ", ", index[1], ", ", index[2], ")");
}

}  // namespace

void run_warp(Warp& warp) {
  const std::vector<Instruction>& code = warp.block->program->code;
  while (!warp.paths.empty() && warp.barrier.instruction == nullptr) {
    const auto ready = std::ranges::find(warp.paths, false, &Warp::Path::waiting);
    if (ready == warp.paths.end()) {
      release_warp_barriers(warp, code.data());
      continue;
    }
    const Warp::Path path = *ready;
    const auto following = warp.paths.erase(ready);
    const uint32_t stop = following == warp.paths.end() ? code.size() : following->pc;
    (warp.block->profile != nullptr ? run_path<true> : run_path<false>)(warp, path.pc, path.lanes,
                                                                        stop);
  }
}

Fault located(const Fault& fault, const Warp& warp, const Instruction& instruction) {
  const Program& program = *warp.block->program;
  const Origin& origin = program.origins[&instruction - program.code.data()];
  const int thread = warp.index * kWarpSize + std::max(fault.lane, 0);
  const std::string source = program.describe_location(origin.location);
  return {fault.code, concat("kernel ", program.name, ": ", fault.what(), "\n  ", origin.opcode,
                             " at ", source, source.empty() ? "" : ", ", "PTX line ",
                             origin.ptx_line, "\n  block ", describe(warp.block->index),
                             ", thread ", describe(unflatten(thread, warp.block->size)))};
}

std::string Program::describe_location(int location) const {
  std::string text;
  for (; location >= 0; location = locations[location].inlined_at) {
    const std::string_view path = locations[location].file;
    text += concat(text.empty() ? "" : ", inlined at ", path.substr(path.rfind('/') + 1), ":",
                   locations[location].line);
  }
  return text;
}

}  // namespace graft::sim
