#pragma once

#include "quant/canonical.h"

namespace graft {

// Whether two weights of one shape are equal but for rounding, by a sample of their rows.
bool are_one_matrix(const CanonicalWeight& a, const CanonicalWeight& b);

}  // namespace graft
