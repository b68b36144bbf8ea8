#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/pattern.h"
#include "quant/format.h"
#include "quant/scales.h"

// The settings that AWQ, GPTQ and auto-round share. They use the same config keys, and auto-round
// writes the other two's tensor layouts.

namespace graft {

struct IntScheme {
  int bits = 4;  // 2, 3, 4 or 8
  Block group = Block::group(128);
  bool is_symmetric = true;
  // Whether inputs were grouped in activation order (desc_act), which makes g_idx required.
  bool has_act_order = false;

  // This scheme, changed by whichever of its keys `config` has.
  [[nodiscard]] IntScheme updated(const Config& config) const;
  // Such as "GPTQ 4-bit, groups of 128".
  [[nodiscard]] std::string describe(std::string_view producer) const;
};

// A config's scheme, with GPTQModel's `dynamic` overrides: the first pattern to match wins. Refuses
// GPTQModel's `rotation` and `adapter` options, which it also offers for AWQ.
class DynamicSchemes {
 public:
  explicit DynamicSchemes(const FormatConfig& config);
  [[nodiscard]] const IntScheme& of(std::string_view module) const;

 private:
  IntScheme default_;
  std::vector<std::pair<Pattern, IntScheme>> overrides_;
};

// Version 1 stores zero point - 1, and version 2 the zero point itself.
enum class GptqVersion { k1, k2 };

AffineIntForm read_gptq(ModuleTensors& module, const IntScheme& scheme, GptqVersion version);
AffineIntForm read_awq_gemm(ModuleTensors& module, const IntScheme& scheme);

// Takes `scales` as GPTQ and AWQ gemm store it, [groups, rows].
GroupScales take_scales_by_group(ModuleTensors& module, Block group);

}  // namespace graft
