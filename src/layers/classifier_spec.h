#pragma once

#include <functional>
#include <string>
#include <vector>

#include "layers/step.h"
#include "pooling/mode.h"

namespace graft {

// What follows a head's linear layer, such as an activation and a norm. It may change x in place.
using HeadFinish = std::function<Tensor(const Rows& rows, Tensor x)>;

inline HeadFinish activated_by(Activation activation) {
  return [activation](const Rows& rows, Tensor x) {
    rows.backend->activate(x, activation, {});
    return x;
  };
}

struct HeadLayerSpec {
  std::string name;      // in full, as the checkpoint has it or would have it
  bool has_bias = true;  // if not, the last layer may still have one
  HeadFinish finish;     // may be empty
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
