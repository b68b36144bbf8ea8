#pragma once

#include "layers/step.h"

// How a step's image features enter the hidden state. A token's features are one or more vectors of
// the hidden size, side by side. The first replaces its embedding, and vector n + 1 is added to its
// output of layer n (DeepStack).

namespace graft {

void replace_image_embeddings(const Step& step, Tensor hidden);

// `hidden` is that layer's output, for all of the step's rows or for only its output rows.
void add_deepstack_features(const Step& step, int layer, Tensor hidden);

}  // namespace graft
