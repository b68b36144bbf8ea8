#pragma once

#include <memory>
#include <utility>

#include "layers/blocks.h"
#include "layers/experts.h"

namespace graft {

// A mixture whose routed experts work in a narrower space, between two projections. The router and
// the shared expert read the input itself.
class LatentSparseMlp final : public FeedForward {
 public:
  LatentSparseMlp(Router router, Linear narrow, const Experts& experts, Linear widen,
                  std::unique_ptr<FeedForward> shared)
      : router_(router),
        narrow_(narrow),
        experts_(experts),
        widen_(widen),
        shared_(std::move(shared)) {}

  [[nodiscard]] std::vector<const Module*> readers() const override {
    std::vector<const Module*> modules = shared_->readers();
    modules.insert(modules.end(), {&narrow_.module(), &router_.module()});
    return modules;
  }

  Tensor operator()(const Rows& rows, Tensor x) const override {
    const Tensor logits = router_(rows, x);
    const Tensor out = widen_(rows, experts_(rows, narrow_(rows, x), logits));
    rows.backend->add_to(out, (*shared_)(rows, x));
    return out;
  }

 private:
  Router router_;
  Linear narrow_;
  Experts experts_;
  Linear widen_;
  std::unique_ptr<FeedForward> shared_;
};

}  // namespace graft
