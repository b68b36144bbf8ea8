// A kernel, decoded for the interpreter.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "ptx/syntax.h"

namespace graft::sim {

inline constexpr int kWarpSize = 32;

// One bit for each lane of a warp.
using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};

// How a register is stored: as a LaneMask, or as 32 lanes of 32 or of 64 bits. Narrower values take
// 32 bits, of which the upper ones mean nothing.
enum class Width : uint8_t { kPredicate, k32, k64 };

struct Warp;
struct Instruction;

// Carries out an instruction for the `active` lanes, of which there is at least one.
using Handler = void (*)(Warp& warp, const Instruction& instruction, LaneMask active);

enum class Flow : uint8_t {
  kNext,
  kBranch,  // To the instruction whose index is `offset`.
  kExit,
  kMembers,    // Waits for the lanes that its last operand names.
  kWholeWarp,  // Needs all 32 lanes.
  kBarrier,    // Waits for the warp's live lanes, then lets other warps run.
};

struct Instruction {
  Handler run = nullptr;
  // Byte offsets in a warp's registers: those that are written, then those that are read.
  // Literals are registers too.
  const uint32_t* operands = nullptr;
  int64_t offset = 0;       // Added to an address.
  uint32_t guard = 0;       // A predicate, which is a constant if the instruction has no guard.
  LaneMask guard_flip = 0;  // All ones for "@!p".
  uint32_t mode = 0;        // Its meaning is the handler's own.
  uint16_t num_written = 0;
  uint16_t num_operands = 0;
  Flow flow = Flow::kNext;
  Space space = Space::kGeneric;
  bool wide_address = false;  // The address register has 64 bits.
};

// Where an instruction came from. One PTX statement can become several instructions.
struct Origin {
  std::string_view opcode;
  int ptx_line = 0;
  int location = -1;     // In Program::locations.
  bool counted = false;  // True for one instruction of each statement.
};

struct Location {
  std::string_view file;
  int line = 0;
  int inlined_at = -1;
};

// What a profile knows of one instruction.
struct Counts {
  uint64_t instructions = 0;
  uint64_t mma = 0;  // In units of one warp's 16 x 8 tile.
  uint64_t shared_passes = 0;
  uint64_t bank_conflicts = 0;  // The passes beyond the fewest possible.
  uint64_t load_sectors = 0;    // Of 32 bytes, in global memory.
  uint64_t load_bytes = 0;
  uint64_t excess_sectors = 0;  // Those of loads beyond the fewest that could hold their bytes.
  uint64_t store_sectors = 0;
  uint64_t store_bytes = 0;
};

struct Program {
  struct Slot {
    uint32_t offset;
    Width width;
    uint64_t value;
  };
  struct Parameter {
    size_t offset;
    size_t size_bytes;
  };

  // "file:line, inlined at file:line", or nothing if the PTX has no line information.
  std::string describe_location(int location) const;

  std::string_view name;
  std::vector<Instruction> code;
  std::vector<Origin> origins;  // One for each instruction.
  std::vector<Location> locations;
  std::vector<uint32_t> operands;
  std::vector<Slot> constants;
  std::vector<Slot> poisoned;  // The registers that may be read before they are written.
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0;
  size_t register_bytes = 0;
  size_t local_bytes = 0;
  size_t static_shared_bytes = 0;
  size_t dynamic_shared_offset = 0;
  unsigned max_threads = 0;
};

constexpr size_t round_up(size_t value, size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace graft::sim
