#pragma once

#include <cstdint>

namespace graft {

// What Engine's resume(), pause() and sleep() ask of the step loop.
enum class Activity : std::uint8_t { kRunning, kPaused, kAsleep };

}  // namespace graft
