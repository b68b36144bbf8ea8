#include "ptx/symbols.h"

#include <algorithm>
#include <charconv>
#include <utility>

#include "machine/shared_memory.h"

namespace graft::sim {
namespace {

// Puts a variable at the end of a space that is `used` bytes long, and returns its offset.
size_t append(const Declaration& declaration, size_t& used) {
  const size_t offset = round_up(used, declaration.alignment);
  used = offset + declaration.size_bytes();
  return offset;
}

}  // namespace

Symbols::Symbols(const Outline& module, PlaceVariable place_variable, Draft& draft,
                 Program& program)
    : module_(module),
      place_variable_(std::move(place_variable)),
      draft_(draft),
      program_(program),
      scopes_(1),
      carry_(draft.add_register({Width::k32})) {}

void Symbols::declare(const Declaration& declaration) {
  bind(declaration.name, place(declaration));
}

void Symbols::declare_kernel_parameter(const Declaration& declaration) {
  const size_t offset = append(declaration, program_.parameter_bytes);
  program_.parameters.push_back({offset, declaration.size_bytes()});
  bind(declaration.name, {Space::kParam, offset});
}

Symbol Symbols::place(const Declaration& declaration) {
  switch (declaration.space) {
    case Space::kRegister: {
      const size_t first = draft_.registers.size();
      draft_.registers.resize(first + declaration.count, {width_of(declaration.type)});
      return {Space::kRegister, first, declaration.numbered ? declaration.count : 0};
    }
    case Space::kShared:
      if (declaration.count > 0) {
        return {Space::kShared, kSharedBase + append(declaration, program_.static_shared_bytes)};
      }
      dynamic_shared_alignment_ = std::max(dynamic_shared_alignment_, declaration.alignment);
      return {.space = Space::kShared, .value = 0, .is_dynamic_shared = true};
    case Space::kGlobal:
      return {Space::kGlobal, place_variable_(declaration)};
    default:
      // The arguments of calls live in local memory too.
      return {Space::kLocal, append(declaration, program_.local_bytes)};
  }
}

std::optional<Symbol> Symbols::find(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  size_t number = 0;
  std::from_chars(name.begin() + stem.size(), name.end(), number);
  for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
    if (const auto found = scope->find(name); found != scope->end()) return found->second;
    if (const auto found = scope->find(stem);
        found != scope->end() && number < found->second.count) {
      return Symbol{Space::kRegister, found->second.value + number};
    }
  }
  const auto variable = module_.variables.find(name);
  if (variable == module_.variables.end()) return std::nullopt;
  return scopes_.front()[name] = place(variable->second);
}

Reg Symbols::dynamic_shared_base(Width width) {
  return dynamic_shared_bases_.emplace_back(
      draft_.add_register({width, VirtualRegister::kConstant}));
}

void Symbols::finish() {
  program_.local_bytes = round_up(program_.local_bytes, 16);
  program_.dynamic_shared_offset =
      round_up(program_.static_shared_bytes, dynamic_shared_alignment_);
  for (const Reg reg : dynamic_shared_bases_) {
    draft_.registers[reg].value = kSharedBase + program_.dynamic_shared_offset;
  }
}

}  // namespace graft::sim
