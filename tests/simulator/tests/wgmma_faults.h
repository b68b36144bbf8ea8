#pragma once

namespace graft::sim {

// The mistakes that planted_sm90a.cu can make.
enum class WgmmaFault { kNone, kNoProxyFence, kNoFence, kNoCommit, kEarlyOverwrite, kNoWait };

}  // namespace graft::sim
