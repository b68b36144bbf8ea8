#include "ptx/decoder.h"

#include <algorithm>
#include <utility>

#include "instructions/families.h"
#include "instructions/lanewise.h"

namespace graft::sim {

Decoder::Decoder(const Statement& statement, const Origin& origin, Symbols& symbols, Draft& draft)
    : statement_(statement),
      origin_(origin),
      symbols_(symbols),
      draft_(draft),
      first_instruction_(draft.code.size()),
      guard_(statement.guard ? static_cast<Reg>(find(statement.guard->text).value)
                             : draft.always()) {
  std::string_view rest = statement.text;
  for (size_t dot = 0; (dot = rest.rfind('.')) != std::string_view::npos;) {
    modifiers_.insert(modifiers_.begin(), rest.substr(dot + 1));
    rest = rest.substr(0, dot);
  }
  name_ = rest;
}

std::optional<Type> Decoder::last_type() const {
  for (auto modifier = modifiers_.rbegin(); modifier != modifiers_.rend(); ++modifier) {
    if (const auto type = Type::named(*modifier)) return type;
  }
  return std::nullopt;
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one_of(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices) {
    if (take(choice)) return static_cast<int>(&choice - choices.begin());
  }
  return -1;
}

int Decoder::require_one_of(std::initializer_list<std::string_view> choices) {
  const int index = take_one_of(choices);
  if (index < 0)
    reject("unknown form of the instruction: it lacks a modifier like .", *choices.begin());
  return index;
}

std::string_view Decoder::take_starting_with(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && take(modifier)) return modifier;
  }
  return {};
}

Type Decoder::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const auto type = Type::named(modifier); type && take(modifier)) return *type;
  }
  reject("unknown type");
}

Space Decoder::take_space() {
  if (take_one_of({"global", "const"}) >= 0) return Space::kGlobal;
  if (take_one_of({"shared", "shared::cta"}) >= 0) return Space::kShared;
  if (take_one_of({"param", "param::entry", "param::func"}) >= 0) return Space::kParam;
  return take("local") ? Space::kLocal : Space::kGeneric;
}

const Operand& Decoder::operand(size_t index) {
  if (index >= num_operands()) reject("too few operands");
  num_operands_used_ = std::max(num_operands_used_, index + 1);
  return statement_.operands[index];
}

std::span<const Operand> Decoder::items(size_t index) {
  const Operand& whole = operand(index);
  return whole.kind == Operand::kList ? std::span(whole.items) : std::span(&whole, 1);
}

bool Decoder::is_predicate(size_t index) {
  const auto symbol = symbols_.find(operand(index).text);
  return symbol && symbol->space == Space::kRegister &&
         info(static_cast<Reg>(symbol->value)).width == Width::kPredicate;
}

Symbol Decoder::find(std::string_view symbol_name) {
  const auto symbol = symbols_.find(symbol_name);
  if (!symbol) reject("unknown name '", symbol_name, "'");
  return *symbol;
}

Reg Decoder::variable_address(const Symbol& symbol, int64_t offset, Type type) {
  if (!symbol.is_dynamic_shared) return constant(symbol.value + offset, type);
  if (offset != 0) reject("unknown form: an offset from dynamic shared memory as a value");
  return symbols_.dynamic_shared_base(width_of(type));
}

Reg Decoder::source(const Operand& from, Type type) {
  if (from.kind == Operand::kList && from.items.size() == 1) return source(from.items[0], type);
  if (from.kind == Operand::kNumber) {
    const uint64_t bits = literal_bits(from, type);
    return constant(type == kPred && bits != 0 ? kAllLanes : bits, type);
  }
  if (from.kind != Operand::kName) reject("unknown form of operand");
  if (from.text == "WARP_SZ") return constant(kWarpSize, type);

  Reg reg = 0;
  if (const auto symbol = symbols_.find(from.text); !symbol) {
    reg = read_special_register(*this, from.text);
  } else if (symbol->space == Space::kRegister) {
    reg = static_cast<Reg>(symbol->value);
  } else {
    return variable_address(*symbol, from.offset, type);
  }
  if (info(reg).width == Width::k64 && width_of(type) == Width::k32) {
    reg = compute(lanewise([](uint64_t a) { return static_cast<uint32_t>(a); }), type, {reg});
  }
  if (info(reg).width != width_of(type) || from.offset != 0 || (from.negated && type != kPred)) {
    reject("the operand ", from.text, " does not suit the instruction's type");
  }
  return from.negated ? compute(lanewise([](bool a) { return !a; }), kPred, {reg}) : reg;
}

Reg Decoder::destination(const Operand& to, Type type) {
  if (to.kind == Operand::kList && to.items.size() == 1) return destination(to.items[0], type);
  if (to.text == "_") return temporary(type);
  const Symbol symbol = find(to.text);
  if (symbol.space != Space::kRegister) reject(to.text, " is not a register");
  const Reg reg = static_cast<Reg>(symbol.value);
  if (info(reg).width == width_of(type)) return reg;
  if (info(reg).width != Width::k64 || type == kPred) {
    reject("the operand ", to.text, " does not suit the instruction's type");
  }
  widenings_.push_back({reg, temporary(type), type.is_signed()});
  return widenings_.back().from;
}

Address Decoder::address(size_t index, Space space) {
  const Operand& where = operand(index);
  if (where.kind != Operand::kAddress) reject("expected an address");
  const Symbol symbol = find(where.text);
  if (symbol.space == Space::kRegister) {
    return {static_cast<Reg>(symbol.value), where.offset, space};
  }
  if (symbol.is_dynamic_shared) {
    return {symbols_.dynamic_shared_base(Width::k32), where.offset, Space::kShared};
  }
  return {constant(0, kB64), static_cast<int64_t>(symbol.value) + where.offset, symbol.space};
}

Reg Decoder::temporary(Type type) {
  return draft_.add_register({width_of(type), VirtualRegister::kTemporary});
}

DraftInstruction& Decoder::emit(Handler handler, std::vector<Reg> written,
                                const std::vector<Reg>& read, uint32_t mode) {
  if (handler == nullptr) reject("unknown instruction");
  DraftInstruction& instruction = draft_.code.emplace_back();
  instruction.run = handler;
  instruction.mode = mode;
  instruction.guard = guard_;
  instruction.guard_flip = statement_.guard && statement_.guard->negated ? kAllLanes : 0;
  instruction.num_written = static_cast<uint16_t>(written.size());
  instruction.registers = std::move(written);
  instruction.registers.insert(instruction.registers.end(), read.begin(), read.end());
  instruction.origin = origin_;
  return instruction;
}

DraftInstruction& Decoder::emit_access(Handler handler, const Address& where,
                                       std::vector<Reg> written, std::vector<Reg> read,
                                       uint32_t mode) {
  read.insert(read.begin(), where.base);
  DraftInstruction& instruction = emit(handler, std::move(written), read, mode);
  instruction.offset = where.offset;
  instruction.space = where.space;
  instruction.wide_address = info(where.base).width == Width::k64;
  return instruction;
}

Reg Decoder::compute(Handler handler, Type type, const std::vector<Reg>& read, uint32_t mode) {
  const Reg result = temporary(type);
  emit(handler, {result}, read, mode);
  return result;
}

void Decoder::emit_simple(Handler handler, Type result, Type sources, size_t num_sources,
                          uint32_t mode) {
  if (handler == nullptr) reject("unknown instruction");
  std::vector<Reg> read;
  for (size_t index = 1; index <= num_sources; ++index) read.push_back(source(index, sources));
  emit(handler, {destination(0, result)}, read, mode);
}

void Decoder::finish() {
  if (!modifiers_.empty()) reject("unknown modifier .", modifiers_.front());
  if (num_operands_used_ < num_operands()) reject("unknown form: too many operands");
  if (draft_.code.size() > first_instruction_) draft_.code.back().origin.counted = true;
  for (const auto& [to, from, is_signed] : widenings_) {
    emit(is_signed ? lanewise([](int32_t a) { return int64_t{a}; })
                   : lanewise([](uint32_t a) { return uint64_t{a}; }),
         {to}, {from});
  }
}

}  // namespace graft::sim
