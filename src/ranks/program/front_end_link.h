#pragma once

#include <filesystem>

#include "ranks/channel.h"
#include "ranks/program/peers.h"

namespace graft {

// Returns a socket that leads to the front end, through the relay if the job has one. When the
// front end hangs up, the job ends, whatever its ranks are busy with or waiting for.
int connect_to_front_end(const Peers& peers, const std::filesystem::path& address);

// For a thread that has nothing left to do until then.
[[noreturn]] void await_end_of_job();

}  // namespace graft
