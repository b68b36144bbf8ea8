#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "layers/step.h"

namespace graft {

// How the hidden states of an input's tokens become one vector.
enum class PoolingMode : std::uint8_t {
  kFirst,
  kLast,
  kMean,
  kMax,
  kMeanSqrtLength,  // the sum over the square root of the number of tokens
  kWeightedMean,    // token i weighs i + 1
};

// What follows a head's linear layer, such as an activation and a norm. It may change x in place.
using HeadFinish = std::function<Tensor(const Rows& rows, Tensor x)>;

inline HeadFinish activated_by(Activation activation) {
  return [activation](const Rows& rows, Tensor x) {
    rows.backend->activate(x, activation, {});
    return x;
  };
}

struct HeadLayerSpec {
  std::string name;  // in full, as the checkpoint has it or would have it
  bool has_bias = true;
  HeadFinish finish;  // may be empty
};

// The layers of a classification head. The last gives the labels' logits, and the others keep the
// hidden size. The checkpoint may lack any of them, since an adapter can bring its own.
using HeadSpec = std::vector<HeadLayerSpec>;

// A family's heads, as its ...ForSequenceClassification and ...ForTokenClassification classes have
// them. The two may share layers.
struct ClassifierSpecs {
  PoolingMode mode = PoolingMode::kFirst;  // what `of_sequence` reads
  HeadSpec of_sequence;
  HeadSpec of_tokens;
};

}  // namespace graft
