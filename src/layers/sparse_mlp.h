#pragma once

#include <memory>
#include <optional>
#include <utility>

#include "layers/blocks.h"
#include "layers/experts.h"

namespace graft {

// A mixture of experts: routed experts, and optionally a shared expert that every token uses.
class SparseMlp final : public FeedForward {
 public:
  // With a `shared_gate`, its sigmoid scales the shared expert's output.
  SparseMlp(Router router, const Experts& experts, std::unique_ptr<FeedForward> shared = nullptr,
            std::optional<Linear> shared_gate = {})
      : router_(router), experts_(experts), shared_(std::move(shared)), shared_gate_(shared_gate) {}

  [[nodiscard]] std::vector<const Module*> readers() const override;

  Tensor operator()(const Rows& rows, Tensor x) const override;

 private:
  Router router_;
  Experts experts_;
  std::unique_ptr<FeedForward> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace graft
