#pragma once

#include "fault.h"
#include "machine/warp.h"

namespace graft::sim {

// Runs a warp until it reaches a barrier of the block, or all its lanes have exited.
//
// When lanes diverge, those at the lowest address run first, and paths merge where they meet.
// A path that reaches a collective instruction waits there for the lanes that it needs.
void run_warp(Warp& warp);

// Adds the kernel, source line, block and thread to a fault.
Fault located(const Fault& fault, const Warp& warp, const Instruction& instruction);

}  // namespace graft::sim
