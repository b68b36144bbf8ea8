#pragma once

#include "layers/blocks.h"
#include "layers/linear.h"

namespace graft {

struct MlpNames {
  const char* gate = "gate_proj";
  const char* up = "up_proj";  // the same as `gate` if one module holds both, the gate's rows first
  const char* down = "down_proj";
};

// down(activation(gate(x)) * up(x))
class GatedMlp final : public FeedForward {
 public:
  GatedMlp(const WeightScope& scope, int hidden_size, int intermediate_size, bool has_bias,
           Activation activation, const MlpNames& names = {});

  [[nodiscard]] std::vector<const Module*> readers() const override;

  Tensor operator()(const Rows& rows, Tensor x) const override;

 private:
  std::array<OutputColumns, 2> gate_up_;
  Linear down_proj_;
  Activation activation_;
};

// down(activation(up(x)))
class UngatedMlp final : public FeedForward {
 public:
  UngatedMlp(Linear up, Activation activation, Linear down)
      : up_(up), activation_(activation), down_(down) {}

  [[nodiscard]] std::vector<const Module*> readers() const override { return {&up_.module()}; }

  Tensor operator()(const Rows& rows, Tensor x) const override;

 private:
  Linear up_;
  Activation activation_;
  Linear down_;
};

}  // namespace graft
