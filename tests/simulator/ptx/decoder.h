#pragma once

#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include "fault.h"
#include "ptx/draft.h"
#include "ptx/symbols.h"

namespace graft::sim {

struct Address {
  Reg base;
  int64_t offset;
  Space space;
};

// One PTX instruction, as the instruction families in instructions/ see it. A family consumes the
// modifiers that it implements, resolves the operands, and emits handlers. Any unconsumed modifier
// or operand rejects the kernel, so nothing is silently ignored.
class Decoder {
 public:
  Decoder(const Statement& statement, const Origin& origin, Symbols& symbols, Draft& draft);

  // The opcode without its modifiers.
  std::string_view name() const { return name_; }
  // The last modifier that is a type, without taking it.
  std::optional<Type> last_type() const;

  bool take(std::string_view modifier);
  // Takes the first of `choices` that is present and returns its index, or -1.
  int take_one_of(std::initializer_list<std::string_view> choices);
  // As take_one_of, but one of them must be present.
  int require_one_of(std::initializer_list<std::string_view> choices);
  // Takes the first modifier that starts with `prefix` and returns it, or nothing.
  std::string_view take_starting_with(std::string_view prefix);
  // Takes the first modifier that is a type.
  Type take_type();
  Space take_space();

  size_t num_operands() const { return statement_.operands.size(); }
  const Operand& operand(size_t index);
  // The members of a list, or else the operand itself.
  std::span<const Operand> items(size_t index);

  bool is_predicate(size_t index);

  // A register that holds the operand at the width of `type`.
  Reg source(const Operand& from, Type type);
  Reg source(size_t index, Type type) { return source(operand(index), type); }
  // The register to write a result of `type` to. If the operand is wider, finish() extends the
  // result into it.
  Reg destination(const Operand& to, Type type);
  Reg destination(size_t index, Type type) { return destination(operand(index), type); }
  Address address(size_t index, Space space);
  uint32_t literal(size_t index) { return literal_bits(operand(index), kB32); }

  Reg constant(uint64_t value, Type type) { return draft_.constant(value, width_of(type)); }
  Reg temporary(Type type);
  Reg carry() const { return symbols_.carry(); }
  VirtualRegister& info(Reg reg) { return draft_.registers[reg]; }

  // The result is valid until the next call.
  DraftInstruction& emit(Handler handler, std::vector<Reg> written, const std::vector<Reg>& read,
                         uint32_t mode = 0);
  // Emits a handler whose first source is the base of `where`.
  DraftInstruction& emit_access(Handler handler, const Address& where, std::vector<Reg> written,
                                std::vector<Reg> read, uint32_t mode = 0);
  // Emits a step whose result is a new temporary of `type`.
  Reg compute(Handler handler, Type type, const std::vector<Reg>& read, uint32_t mode = 0);
  // Emits "op d, a, b, ..." with `num_sources` sources, all of one type.
  void emit_simple(Handler handler, Type result, Type sources, size_t num_sources,
                   uint32_t mode = 0);

  void finish();

 private:
  struct Widening {
    Reg to;
    Reg from;
    bool is_signed;
  };

  Symbol find(std::string_view symbol_name);
  Reg variable_address(const Symbol& symbol, int64_t offset, Type type);

  const Statement& statement_;
  Origin origin_;
  Symbols& symbols_;
  Draft& draft_;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  size_t num_operands_used_ = 0;
  size_t first_instruction_;
  Reg guard_;
  std::vector<Widening> widenings_;
};

}  // namespace graft::sim
