#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

// Multi-head latent attention in its absorbed form, composed of a backend's other ops. With K and V
// a head's key and value rows of the up-projection, and c a token's latent:
//
//   q . (K c) = (K'q) . c     and     sum of p * (V c) = V (sum of p * c)
//
// So all heads attend to the latents themselves, as one KV head. Prefill and decode both take this
// form, since expanding the latents would round differently.

namespace graft {

// The up-projection, or a LoRA factor of it, cut into the matrices that the absorbed form needs.
class SplitWeight final : public Weight {
 public:
  // Keeps heads [first_head, first_head + num_heads).
  SplitWeight(const Backend& backend, const CanonicalWeight& weight, const LatentShape& shape,
              WeightUse use, int first_head, int num_heads);

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] int first_head() const { return first_head_; }

  // K' and V of a kept head, counted from first_head(). LoRA's A has no heads: its only entries, at
  // index 0, are A' and A.
  [[nodiscard]] const Weight* keys(int head) const { return keys_[head].get(); }
  [[nodiscard]] const Weight* values(int head) const { return values_[head].get(); }

 private:
  std::vector<std::unique_ptr<Weight>> keys_;
  std::vector<std::unique_ptr<Weight>> values_;
  int first_head_;
  std::size_t size_bytes_ = 0;
};

// Backend::latent_attention for the heads that the op's weights keep. op.out has only their
// columns.
void attend_to_latents(Backend& backend, const LatentAttentionOp& op, KvStore& store);

}  // namespace graft
