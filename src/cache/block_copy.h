#pragma once

#include "backend/operands.h"

namespace graft {

// A block to copy in every layer of a group.
struct BlockCopy {
  int group = 0;
  BlockId from = 0;
  BlockId to = 0;
};

}  // namespace graft
