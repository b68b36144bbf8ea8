#pragma once

#include <memory>
#include <string_view>

#include "machine/program.h"
#include "ptx/parser.h"
#include "ptx/symbols.h"

namespace graft::sim {

// Parses and decodes one kernel of a module, inlining the functions that it calls. Throws a Fault
// that lists every unknown or forbidden instruction, even those that would never execute.
std::unique_ptr<Program> translate(const Outline& module, std::string_view kernel,
                                   const PlaceVariable& place_variable);

}  // namespace graft::sim
