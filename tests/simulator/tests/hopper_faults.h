#pragma once

namespace graft::sim {

// The mistakes that planted_sm90a.cu can make.
enum class WgmmaFault { kNone, kNoProxyFence, kNoFence, kNoCommit, kEarlyOverwrite, kNoWait };
enum class BulkFault { kNone, kNoWait, kWrongParity, kTooFewBytes, kTooManyBytes, kNoInitBarrier };
enum class OverlapFault { kNone, kEarlyRead, kEarlyWrite, kReadOnlyCache, kNoWait };

}  // namespace graft::sim
