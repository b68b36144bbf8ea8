#pragma once

#include <optional>
#include <string_view>

#include "quant/format.h"

namespace graft {

// A way to quantize dense weights at load.
struct Rounding {
  std::string_view flag;
  std::string_view format;  // for the log
  Form (*round)(const CanonicalWeight& dense);
};

// Checks --quantization against the checkpoint's format, and returns the load-time quantization
// that it asks for, or null. Throws OptionError.
const Rounding* resolve_quantization_flag(std::string_view flag,
                                          const std::optional<Format>& format);

}  // namespace graft
