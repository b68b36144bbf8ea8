// Hopper's wgmma, for m64nNk16 with 16-bit inputs and float32 sums.
//
// Each warp of the four computes its own 16 rows. It reads its operands when the instruction is
// issued, and writes the sums when it is awaited. By then the operands must not have changed.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "instructions/addressing.h"
#include "instructions/families.h"
#include "instructions/tensor_core.h"
#include "settings.h"

namespace graft::sim {
namespace {

// The instruction's mode. Its operands are the sums, then whether to add to them, B's descriptor,
// and A's descriptor or four fragments.
enum Flag : uint32_t {
  kIsBfloat = 1,
  kTransposeA = 2,
  kTransposeB = 4,
  kNegate = 8,
  kAInRegisters = 16
};

constexpr size_t kMaxColumns = 256;
constexpr int kMaxFragments = 4 + kMaxColumns / 4;

// A matrix in shared memory, made of 8 x 8 fragments. Its outer dimension is M for A and N for B.
class SharedMatrix {
 public:
  SharedMatrix(uint64_t descriptor, bool transposed)
      : start_(field(descriptor, 0)),
        leading_bytes_(field(descriptor, 16)),
        stride_bytes_(field(descriptor, 32)),
        swizzled_(descriptor >> 62 != 0),
        row_bytes_(swizzled_ ? 256 >> (descriptor >> 62) : kFragmentRowBytes),
        transposed_(transposed) {
    if ((descriptor >> 49 & 7) != 0) {
      throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "a descriptor's base offset is not simulated");
    }
  }

  // Reads outer indices 8 * group onward and inputs 8 * step onward, with a row for each of the
  // former.
  void read(Warp& warp, uint32_t group, uint32_t step, Row& fragment) const {
    SharedMemory& shared = warp.block->shared;
    const uint32_t first = start_ + fragment_offset(group, step);
    uint32_t addresses[8];
    uint32_t furthest = 0;
#pragma GCC unroll 1
    for (uint32_t row = 0; row < 8; ++row) {
      const uint32_t plain = first + row * row_bytes_;
      addresses[row] = plain ^ (plain >> 7 & (row_bytes_ / kFragmentRowBytes - 1)) << 4;
      furthest = std::max(furthest, addresses[row] - kSharedBase);
    }
    check_access("shared", furthest, kFragmentRowBytes, shared.size_bytes(), -1);
    if (shared.checks_races()) shared.note_async_reads(addresses, warp.index);
    const uint8_t* memory = shared.at(0);
    for (int row = 0; row < 8; ++row) {
      std::memcpy(fragment_row(fragment, row), memory + addresses[row], kFragmentRowBytes);
    }
    if (transposed_) transpose_fragment(fragment);
  }

 private:
  static uint32_t field(uint64_t descriptor, int bit) { return (descriptor >> bit & 0x3FFF) << 4; }

  uint32_t fragment_offset(uint32_t group, uint32_t step) const {
    if (!swizzled_) return group * stride_bytes_ + step * leading_bytes_;
    if (!transposed_) return group * stride_bytes_ + step * kFragmentRowBytes;
    const uint32_t per_row = row_bytes_ / kFragmentRowBytes;
    return group / per_row * leading_bytes_ + group % per_row * kFragmentRowBytes +
           step * stride_bytes_;
  }

  uint32_t start_;
  uint32_t leading_bytes_;
  uint32_t stride_bytes_;
  bool swizzled_;
  uint32_t row_bytes_;
  bool transposed_;
};

// Four of A, then two of B for every 8 columns.
int count_fragments(const Instruction& instruction) { return 4 + instruction.num_written / 2; }

void read_fragments(Warp& warp, const PendingProduct& product, Row* fragments) {
  const Instruction& instruction = *product.instruction;
  const int num_sums = instruction.num_written;

  for (int index = 0; index < 4; ++index) {
    if ((instruction.mode & kAInRegisters) != 0) {
      fragments[index] = *warp.operand<Row>(instruction, num_sums + 2 + index);
    } else {
      SharedMatrix(product.descriptors[0], (instruction.mode & kTransposeA) != 0)
          .read(warp, warp.index % 4 * 2 + index % 2, index / 2, fragments[index]);
    }
    if ((instruction.mode & kNegate) == 0) continue;
    for (uint32_t& pair : fragments[index].lanes) pair ^= 0x80008000;
  }
  const SharedMatrix b(product.descriptors[1], (instruction.mode & kTransposeB) != 0);
  for (int index = 0; index < num_sums / 2; ++index) {
    b.read(warp, index / 2, index % 2, fragments[4 + index]);
  }
}

uint64_t read_descriptor(Warp& warp, const Instruction& instruction, int index) {
  const uint64_t* lanes = warp.operand<uint64_t>(instruction, index);
  if (std::count(lanes, lanes + kWarpSize, lanes[0]) != kWarpSize) {
    throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "the lanes give different descriptors");
  }
  return lanes[0];
}

void issue(Warp& warp, const Instruction& instruction, LaneMask) {
  const Dim3& size = warp.block->size;
  if (static_cast<uint32_t>(warp.index / 4 + 1) * 4 * kWarpSize > size[0] * size[1] * size[2]) {
    throw Fault(CUDA_ERROR_ILLEGAL_INSTRUCTION, "wgmma needs a whole group of four warps");
  }
  if (!warp.products_fenced) {
    throw Fault(CUDA_ERROR_LAUNCH_FAILED, "no wgmma.fence comes before this wgmma");
  }
  const int num_sums = instruction.num_written;
  PendingProduct product{&instruction, warp.product_groups,
                         *warp.operand(instruction, num_sums) != 0};
  if ((instruction.mode & kAInRegisters) == 0) {
    product.descriptors[0] = read_descriptor(warp, instruction, num_sums + 2);
  }
  product.descriptors[1] = read_descriptor(warp, instruction, num_sums + 1);
  Row fragments[kMaxFragments];
  read_fragments(warp, product, fragments);
  warp.product_fragments.insert(warp.product_fragments.end(), fragments,
                                fragments + count_fragments(instruction));
  warp.products.push_back(product);
  if (warp.block->profile != nullptr) warp.block->counts_of(instruction).mma += num_sums / 4;
}

void complete(Warp& warp, const PendingProduct& product, const Row* in) {
  const Instruction& instruction = *product.instruction;
  if (warp.block->shared.checks_races()) {
    Row now[kMaxFragments];
    read_fragments(warp, product, now);
    if (std::memcmp(now, in, count_fragments(instruction) * sizeof(Row)) != 0) {
      throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                  "shared memory changed before the wgmma that reads it had been awaited");
    }
  }
  const Row* a[] = {&in[0], &in[1], &in[2], &in[3]};
  const LeftTile left(a, 2, (instruction.mode & kIsBfloat) != 0);
  for (int tile = 0; tile < instruction.num_written / 4; ++tile) {
    Row* sums[4];
    for (int index = 0; index < 4; ++index) {
      sums[index] = warp.operand<Row>(instruction, 4 * tile + index);
      if (!product.accumulates) *sums[index] = {};
    }
    const Row* b[] = {&in[4 + 2 * tile], &in[5 + 2 * tile]};
    left.multiply(b, sums, sums);
    if (settings().wrong_wgmma) spoil(*sums[0]);
  }
}

// The mode is the number of committed groups that may stay in flight.
void wait_group(Warp& warp, const Instruction& instruction, LaneMask) {
  auto product = warp.products.begin();
  auto fragments = warp.product_fragments.begin();
  for (; product != warp.products.end() && warp.product_groups - product->group > instruction.mode;
       ++product) {
    complete(warp, *product, &*fragments);
    fragments += count_fragments(*product->instruction);
  }
  warp.product_fragments.erase(warp.product_fragments.begin(), fragments);
  warp.products.erase(warp.products.begin(), product);
}

// Its one operand is about to be read, or written if the mode is 1.
void check_not_in_flight(Warp& warp, const Instruction& check, LaneMask active) {
  for (const PendingProduct& product : warp.products) {
    const Instruction& wgmma = *product.instruction;
    const uint32_t* end =
        wgmma.operands + (check.mode != 0 ? wgmma.num_operands : wgmma.num_written);
    if (std::find(wgmma.operands, end, check.operands[0]) != end) {
      throw Fault(CUDA_ERROR_LAUNCH_FAILED,
                  "it touches a register of a wgmma that has not been awaited", first_lane(active));
    }
  }
}

DraftInstruction& decode_product(Decoder& decoder) {
  const std::string_view shape = decoder.take_starting_with("m64n");
  const Type types[] = {decoder.take_type(), decoder.take_type(), decoder.take_type()};
  if (!shape.ends_with("k16") || types[0] != kF32 || !types[1].is_half() || types[2] != types[1]) {
    reject("unknown form: only 16-bit floats with float32 sums are simulated");
  }
  const auto pinned = [&](Reg reg) {
    VirtualRegister& info = decoder.info(reg);
    if (info.role == VirtualRegister::kVariable) info.role = VirtualRegister::kAsync;
    return reg;
  };
  std::vector<Reg> sums;
  for (const Operand& item : decoder.items(0))
    sums.push_back(pinned(decoder.destination(item, kF32)));
  if (2 * sums.size() > kMaxColumns || shape != concat("m64n", 2 * sums.size(), "k16"))
    reject("wrong number of registers");

  std::vector<Reg> read{decoder.source(3, kPred), decoder.source(2, kB64)};
  uint32_t flags = 0;
  size_t next = 6;
  if (decoder.items(1).size() == 4) {
    flags |= kAInRegisters;
    for (const Operand& item : decoder.items(1)) read.push_back(pinned(decoder.source(item, kB32)));
  } else {
    read.push_back(decoder.source(1, kB64));
    if (decoder.literal(next++) != 0) flags |= kTransposeA;
  }
  if (decoder.literal(next) != 0) flags |= kTransposeB;
  if (decoder.literal(4) != decoder.literal(5)) flags |= kNegate;
  if (types[1].kind == Type::kBfloat) flags |= kIsBfloat;
  DraftInstruction& instruction = decoder.emit(issue, sums, read, flags);
  instruction.is_async = true;
  return instruction;
}

DraftInstruction& decode_form(Decoder& decoder) {
  switch (decoder.require_one_of({"mma_async", "fence", "commit_group", "wait_group"})) {
    case 0:
      return decode_product(decoder);
    case 1:
      return decoder.emit(
          [](Warp& warp, const Instruction&, LaneMask) { warp.products_fenced = true; }, {}, {});
    case 2:
      return decoder.emit([](Warp& warp, const Instruction&, LaneMask) { ++warp.product_groups; },
                          {}, {});
    default:
      return decoder.emit(wait_group, {}, {}, decoder.literal(0));
  }
}

}  // namespace

bool decode_wgmma(Decoder& decoder) {
  if (decoder.name() != "wgmma") return false;
  decoder.require_one_of({"sync"});
  decoder.require_one_of({"aligned"});
  decode_form(decoder).flow = Flow::kWholeWarp;
  return true;
}

void guard_async_registers(Draft& draft) {
  if (std::ranges::none_of(draft.code, &DraftInstruction::is_async)) return;
  std::vector<DraftInstruction> code;
  std::vector<int64_t> new_pc;
  for (DraftInstruction& instruction : draft.code) {
    new_pc.push_back(std::ssize(code));
    for (size_t index = 0; index < instruction.registers.size() && !instruction.is_async; ++index) {
      const Reg reg = instruction.registers[index];
      if (draft.registers[reg].role != VirtualRegister::kAsync) continue;
      DraftInstruction& check = code.emplace_back();
      check.run = check_not_in_flight;
      check.registers = {reg};
      check.mode = index < instruction.num_written ? 1 : 0;
      check.guard = instruction.guard;
      check.guard_flip = instruction.guard_flip;
      check.origin = instruction.origin;
      check.origin.counted = false;
    }
    code.push_back(std::move(instruction));
  }
  for (DraftInstruction& instruction : code) {
    if (instruction.flow == Flow::kBranch) instruction.offset = new_pc[instruction.offset];
  }
  draft.code = std::move(code);
}

}  // namespace graft::sim
