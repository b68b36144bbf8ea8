#include "layers/activation.h"

#include <fmt/format.h>

#include "base/text.h"

namespace graft {

Activation read_activation(const Config& config, const char* key, const std::string& fallback) {
  const auto name = config.get(key, fallback);
  if (name == "silu" || name == "swish") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name == "quick_gelu") return Activation::kQuickGelu;
  if (name == "relu2") return Activation::kReluSquared;
  config.fail(key, fmt::format("is '{}', but graft computes only silu, gelu, gelu_pytorch_tanh, "
                               "quick_gelu and relu2. Check that model_type is right.",
                               printable(name)));
}

}  // namespace graft
