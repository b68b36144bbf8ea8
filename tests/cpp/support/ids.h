#pragma once

#include <cstddef>
#include <numeric>
#include <vector>

#include "graft/request.h"

namespace graft {

// Consecutive ids, as Engine gives them to EngineCore::submit.
inline std::vector<RequestId> ids_from(RequestId first, std::size_t count) {
  std::vector<RequestId> ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

}  // namespace graft
