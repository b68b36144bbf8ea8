#pragma once

// Error messages shared by the single-process engine and the engine that runs on several ranks.

namespace graft {

inline constexpr const char* kForeignAdapter =
    "adapter was not loaded by this engine. Load it with this one's load_adapter.";
inline constexpr const char* kForeignImage =
    "images: one was not prepared by this engine. Use its prepare_image().";
inline constexpr const char* kEngineStopped = "The engine has been stopped.";

}  // namespace graft
