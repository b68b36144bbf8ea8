#pragma once

#include <memory>
#include <string_view>

#include "machine/program.h"
#include "ptx/parser.h"
#include "ptx/symbols.h"

namespace graft::sim {

// Parses and decodes one kernel of a module, with the functions that it calls inlined. Throws a
// Fault that lists the instructions which are unknown or not allowed, whether they would run or
// not.
std::unique_ptr<Program> translate(const Outline& module, std::string_view kernel,
                                   const PlaceVariable& place_variable);

}  // namespace graft::sim
