#pragma once

#include "quant/canonical.h"

namespace graft {

// Whether two weights of the same shape are equal up to quantization error, judged on sampled rows.
bool are_nearly_equal(const CanonicalWeight& a, const CanonicalWeight& b);

}  // namespace graft
