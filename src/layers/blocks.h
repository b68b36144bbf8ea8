#pragma once

#include <span>
#include <vector>

#include "layers/step.h"
#include "modules/module_table.h"

// One half of a decoder layer: a TokenMixer or a FeedForward.

namespace graft {

class Block {
 public:
  Block() = default;
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  // The modules that read the block's input, in an order that Fold::targets accepts.
  [[nodiscard]] virtual std::vector<const Module*> readers() const = 0;
};

// The half that mixes information across tokens: softmax attention or linear attention.
class TokenMixer : public Block {
 public:
  // `angles` has one tensor for each of the model's RoPEs, followed by a column of per-token query
  // scales if the model has a DecoderSpec::query_factor.
  [[nodiscard]] virtual Tensor mix(const Step& step, Tensor x,
                                   std::span<const Tensor> angles) const = 0;
  // Returns only the output rows of mix(), but updates the cache for all rows as mix() does.
  [[nodiscard]] virtual Tensor mix_output_rows(const Step& step, Tensor x,
                                               std::span<const Tensor> angles) const {
    return step.keep_output_rows(mix(step, x, angles));
  }
  // The output projection. It treats each row alone, so rows that nobody reads can be left out.
  [[nodiscard]] virtual Tensor project(const Rows& rows, Tensor mixed) const = 0;
  // Whether mix() writes to the cache, and so must run even for rows whose output nobody reads.
  [[nodiscard]] virtual bool writes_cache() const { return true; }
};

// The half that treats each row alone.
class FeedForward : public Block {
 public:
  virtual Tensor operator()(const Rows& rows, Tensor x) const = 0;
};

}  // namespace graft
