#pragma once

#include <optional>

#include "layers/experts.h"
#include "layers/gated_mlp.h"

namespace graft {

// A mixture of experts: routed experts, and optionally a shared expert that every token uses.
class SparseMlp final : public FeedForward {
 public:
  struct Shared {
    int intermediate_size = 0;  // 0 if there is no such expert
    bool is_gated = false;      // its output is scaled by sigmoid(shared_expert_gate(x))
  };

  SparseMlp(const WeightScope& scope, const char* router_name, const ExpertsConfig& config,
            const Shared& shared);

  [[nodiscard]] std::vector<const Module*> readers() const override;

  Tensor operator()(const Rows& rows, Tensor x) const override;

 private:
  Router router_;
  Experts experts_;
  std::optional<GatedMlp> shared_expert_;
  std::optional<Linear> shared_expert_gate_;
};

}  // namespace graft
