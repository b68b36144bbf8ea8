#pragma once

#include "quant/canonical.h"
#include "quant/scales.h"

// Round-to-nearest quantization of a dense weight at load time, with no calibration data.

namespace graft {

// Symmetric codes from -127 to 127, with scale = the block's largest magnitude / 127.
AffineIntForm round_to_int8(const CanonicalWeight& dense, Block block);

// Asymmetric codes in groups of 64 inputs. A group's range is clipped, and its scale then fitted,
// for the least squared error, in which larger weights count for more.
AffineIntForm round_to_int4(const CanonicalWeight& dense);

// Scale = the block's largest magnitude / 448.
Fp8Form round_to_fp8(const CanonicalWeight& dense, Block block);

// The codes and scales of bitsandbytes' quantize_4bit with NF4, blocks of 64 and no nesting.
CodebookForm round_to_nf4(const CanonicalWeight& dense);

}  // namespace graft
