#pragma once

#include <string>
#include <string_view>

#include "checkpoint/stored_tensor.h"

// torchao saves a quantized weight as a subclass of torch's tensor, with plain tensors as its
// attributes. Both containers present those parts as other quantizers name them: "<weight>" for the
// codes, then "<weight>_scale" and "<weight>_zero_point". Int4Tensor's are "<weight>_packed",
// "<weight>_scale" and "<weight>_offset".

namespace graft {

struct TorchaoTensor {
  std::string weight;     // such as "model.layers.0.mlp.up_proj.weight"
  std::string_view type;  // the class that holds the parts, without its module

  // What the names of its parts begin with in a safetensors file.
  [[nodiscard]] std::string flattened_prefix() const;

  // Names `part`, which is the attribute `attribute`. Throws CheckpointError for a class or an
  // attribute that graft does not read.
  void name_part(std::string_view attribute, StoredTensor& part) const;
};

}  // namespace graft
