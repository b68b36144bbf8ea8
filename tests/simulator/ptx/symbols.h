#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx/draft.h"
#include "ptx/parser.h"

namespace graft::sim {

struct Symbol {
  Space space;
  uint64_t value;    // A Reg, or an address in `space`.
  size_t count = 0;  // Of numbered registers, of which `value` is the first.
  bool is_dynamic_shared = false;
};

// Returns the device address of one of a module's global or constant variables.
using PlaceVariable = std::function<uint64_t(const Declaration&)>;

// The names that are in scope while a kernel is decoded. Declaring a variable gives it its memory.
class Symbols {
 public:
  Symbols(const Outline& module, PlaceVariable place_variable, Draft& draft, Program& program);

  void open_scope() { scopes_.emplace_back(); }
  void close_scope() { scopes_.pop_back(); }

  void declare(const Declaration& declaration);
  void declare_kernel_parameter(const Declaration& declaration);
  void bind(std::string_view name, const Symbol& symbol) { scopes_.back()[name] = symbol; }

  // A module-level variable is allocated when it is first looked up.
  std::optional<Symbol> find(std::string_view name);

  // A constant for the start of dynamic shared memory, whose value is known only at finish().
  Reg dynamic_shared_base(Width width);
  // The flag of add.cc and addc.
  Reg carry() const { return carry_; }

  void finish();

 private:
  Symbol place(const Declaration& declaration);

  const Outline& module_;
  PlaceVariable place_variable_;
  Draft& draft_;
  Program& program_;
  std::vector<std::unordered_map<std::string_view, Symbol>> scopes_;
  std::vector<Reg> dynamic_shared_bases_;
  size_t dynamic_shared_alignment_ = 1;
  Reg carry_;
};

}  // namespace graft::sim
