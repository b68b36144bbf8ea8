// A kernel after decoding, while its registers are still virtual.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "machine/program.h"

namespace graft::sim {

// An index in Draft::registers.
using Reg = uint32_t;

struct VirtualRegister {
  enum Role : uint8_t {
    kVariable,
    kTemporary,  // Local to one statement, so even a predicated write starts its live range.
    kConstant,
    kAsync,  // An operand of wgmma, which uses it after the instruction has been issued.
  };

  Width width;
  Role role = kVariable;
  uint64_t value = 0;  // Of a constant.
};

struct DraftInstruction : Instruction {
  std::vector<Reg> registers;  // These become `operands`. `guard` is a Reg too.
  Origin origin;
  bool is_async = false;  // Its accumulators and A fragments have the role kAsync.
};

inline Width width_of(Type type) {
  return type == kPred ? Width::kPredicate : type.bits == 64 ? Width::k64 : Width::k32;
}

struct Draft {
  Reg add_register(VirtualRegister added) {
    registers.push_back(added);
    return static_cast<Reg>(registers.size() - 1);
  }

  Reg constant(uint64_t value, Width width) {
    const auto [known, is_new] = constants.try_emplace({width, value});
    if (is_new) known->second = add_register({width, VirtualRegister::kConstant, value});
    return known->second;
  }

  Reg always() { return constant(kAllLanes, Width::kPredicate); }

  std::vector<DraftInstruction> code;
  std::vector<VirtualRegister> registers;
  std::map<std::pair<Width, uint64_t>, Reg> constants;
};

// Assigns storage to the virtual registers, and fills in `program`'s code. nvcc uses thousands of
// virtual registers. Those with disjoint live ranges share storage, so that a warp's state fits in
// the host's cache.
void allocate_registers(const Draft& draft, Program& program);

}  // namespace graft::sim
