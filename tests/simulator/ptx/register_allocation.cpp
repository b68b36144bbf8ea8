#include <algorithm>
#include <limits>
#include <queue>
#include <span>
#include <utility>

#include "ptx/draft.h"

namespace graft::sim {
namespace {

struct BasicBlock {
  int first = 0;  // Instructions, inclusive.
  int last = 0;
  std::vector<int> predecessors;
};

// The instructions between which a register must keep its place.
struct Lifetime {
  void include(int pc) {
    start = std::min(start, pc);
    end = std::max(end, pc);
  }

  int start = std::numeric_limits<int>::max();
  int end = -1;
  bool live_at_entry = false;
};

bool is_guarded(const Draft& draft, const DraftInstruction& instruction) {
  return draft.registers[instruction.guard].role != VirtualRegister::kConstant ||
         instruction.guard_flip != 0;
}

std::vector<BasicBlock> find_basic_blocks(const Draft& draft) {
  const int size = static_cast<int>(draft.code.size());
  const auto jumps = [&](int pc) {
    return draft.code[pc].flow == Flow::kBranch || draft.code[pc].flow == Flow::kExit;
  };
  std::vector<bool> is_target(size);
  for (const DraftInstruction& instruction : draft.code) {
    if (instruction.flow == Flow::kBranch) is_target[instruction.offset] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<int> block_of(size);
  for (int pc = 0; pc < size; ++pc) {
    if (pc == 0 || is_target[pc] || jumps(pc - 1)) blocks.push_back({.first = pc});
    blocks.back().last = pc;
    block_of[pc] = static_cast<int>(blocks.size()) - 1;
  }
  for (int index = 0; index < std::ssize(blocks); ++index) {
    const int pc = blocks[index].last;
    const DraftInstruction& last = draft.code[pc];
    if (last.flow == Flow::kBranch) blocks[block_of[last.offset]].predecessors.push_back(index);
    if (pc + 1 < size && (!jumps(pc) || is_guarded(draft, last))) {
      blocks[index + 1].predecessors.push_back(index);
    }
  }
  return blocks;
}

std::vector<Lifetime> find_lifetimes(const Draft& draft) {
  const std::vector<BasicBlock> blocks = find_basic_blocks(draft);
  std::vector<Lifetime> lifetimes(draft.registers.size());
  // For each register, the blocks that overwrite it, and those that read it before doing so.
  std::vector<std::vector<int>> writers(lifetimes.size());
  std::vector<std::vector<int>> readers(lifetimes.size());
  for (int index = 0; index < std::ssize(blocks); ++index) {
    const auto has_block = [&](const std::vector<int>& list) {
      return !list.empty() && list.back() == index;
    };
    for (int pc = blocks[index].first; pc <= blocks[index].last; ++pc) {
      const DraftInstruction& instruction = draft.code[pc];
      const auto read = [&](Reg reg) {
        if (draft.registers[reg].role == VirtualRegister::kConstant) return;
        lifetimes[reg].include(pc);
        if (!has_block(writers[reg]) && !has_block(readers[reg])) readers[reg].push_back(index);
      };
      const std::span registers(instruction.registers);
      read(instruction.guard);
      std::ranges::for_each(registers.subspan(instruction.num_written), read);
      for (const Reg reg : registers.first(instruction.num_written)) {
        lifetimes[reg].include(pc);
        const bool overwrites = !is_guarded(draft, instruction) ||
                                draft.registers[reg].role == VirtualRegister::kTemporary;
        if (overwrites && !has_block(writers[reg])) writers[reg].push_back(index);
      }
    }
  }

  // A register is live on every path that leads back from a read to a write.
  std::vector<int64_t> last_live_in(blocks.size(), -1);
  for (Reg reg = 0; reg < lifetimes.size(); ++reg) {
    Lifetime& lifetime = lifetimes[reg];
    for (std::vector<int>& pending = readers[reg]; !pending.empty();) {
      const int index = pending.back();
      pending.pop_back();
      if (std::exchange(last_live_in[index], reg) == reg) continue;
      lifetime.include(blocks[index].first);
      lifetime.live_at_entry |= index == 0;
      for (const int predecessor : blocks[index].predecessors) {
        lifetime.include(blocks[predecessor].last);
        if (!std::ranges::binary_search(writers[reg], predecessor)) pending.push_back(predecessor);
      }
    }
    if (draft.registers[reg].role == VirtualRegister::kAsync) {
      lifetime = {0, static_cast<int>(draft.code.size()), true};
    }
  }
  return lifetimes;
}

// A linear scan. Registers share a place only with others of their width, so a lane keeps its own
// bytes, and lanes that have diverged cannot disturb each other.
std::vector<uint32_t> assign_places(const Draft& draft, Program& program) {
  const std::vector<Lifetime> lifetimes = find_lifetimes(draft);
  std::vector<uint32_t> places(lifetimes.size());
  const auto new_place = [&](Width width) {
    const size_t place = program.register_bytes;
    // Predicates take 32 bytes, which keeps the rest aligned.
    program.register_bytes += width == Width::kPredicate ? 32 : width == Width::k32 ? 128 : 256;
    return static_cast<uint32_t>(place);
  };
  std::vector<Reg> order;
  for (Reg reg = 0; reg < lifetimes.size(); ++reg) {
    const VirtualRegister& info = draft.registers[reg];
    if (info.role == VirtualRegister::kConstant) {
      places[reg] = new_place(info.width);
      program.constants.push_back({places[reg], info.width, info.value});
    } else if (lifetimes[reg].end >= 0) {
      order.push_back(reg);
    }
  }
  std::ranges::sort(order, {}, [&](Reg reg) { return lifetimes[reg].start; });

  using Ending = std::pair<int, Reg>;
  std::priority_queue<Ending, std::vector<Ending>, std::greater<>> live;
  std::map<Width, std::vector<uint32_t>> vacant;
  for (const Reg reg : order) {
    for (; !live.empty() && live.top().first < lifetimes[reg].start; live.pop()) {
      vacant[draft.registers[live.top().second].width].push_back(places[live.top().second]);
    }
    const Width width = draft.registers[reg].width;
    std::vector<uint32_t>& candidates = vacant[width];
    if (candidates.empty()) candidates.push_back(new_place(width));
    places[reg] = candidates.back();
    candidates.pop_back();
    live.emplace(lifetimes[reg].end, reg);
    if (lifetimes[reg].live_at_entry) program.poisoned.push_back({places[reg], width, ~0ULL});
  }
  return places;
}

}  // namespace

void allocate_registers(const Draft& draft, Program& program) {
  const std::vector<uint32_t> places = assign_places(draft, program);
  for (const DraftInstruction& instruction : draft.code) {
    for (const Reg reg : instruction.registers) program.operands.push_back(places[reg]);
  }
  const uint32_t* operands = program.operands.data();
  for (const DraftInstruction& drafted : draft.code) {
    Instruction& instruction = program.code.emplace_back(drafted);
    instruction.operands = operands;
    instruction.num_operands = static_cast<uint16_t>(drafted.registers.size());
    instruction.guard = places[drafted.guard];
    operands += instruction.num_operands;
    program.origins.push_back(drafted.origin);
  }
}

}  // namespace graft::sim
