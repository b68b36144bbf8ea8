#pragma once

#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "ptx/syntax.h"

namespace graft::sim {

// What a module declares at its top level.
struct Outline {
  std::unordered_map<std::string_view, Function> functions;
  std::unordered_map<std::string_view, Declaration> variables;
  std::map<int, std::string_view> files;
};

// Skips the bodies of functions, so that a large module loads quickly.
Outline parse_outline(std::string_view ptx);

std::vector<Statement> parse_body(const Function& function);

}  // namespace graft::sim
