#pragma once

#include <functional>
#include <memory>

#include "layers/gated_delta_net.h"
#include "models/decoder_builder.h"

// What Qwen3.5 and Qwen3-Next share.

namespace graft {

using DeclareDeltaInputs = DeltaColumns (*)(const WeightScope& scope, const DeltaNetConfig& config);
using MlpOfLayer = std::function<std::unique_ptr<FeedForward>(int index)>;

// Adds every layer: a GatedDeltaNet or gated attention, as the config says, and then an MLP.
void add_delta_net_layers(DecoderBuilder& decoder, DeclareDeltaInputs declare_inputs,
                          const MlpOfLayer& make_mlp);

}  // namespace graft
