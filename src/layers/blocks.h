#pragma once

#include <span>
#include <vector>

#include "layers/step.h"
#include "modules/module_table.h"

// The two halves of a decoder layer.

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

// The half in which tokens meet.
class TokenMixer : public Block {
 public:
  // `angles` has the step's angles under each of the model's RoPEs, and then a column of its
  // query factors, if the model has any.
  [[nodiscard]] virtual Tensor mix(const Step& step, Tensor x,
                                   std::span<const Tensor> angles) const = 0;
  // The wanted rows of what mix() gives. The cache gets all that mix() would leave there.
  [[nodiscard]] virtual Tensor mix_output_rows(const Step& step, Tensor x,
                                               std::span<const Tensor> angles) const {
    return step.keep_output_rows(mix(step, x, angles));
  }
  // The output projection. It treats each row alone, so rows that nobody reads can be left out.
  [[nodiscard]] virtual Tensor project(const Rows& rows, Tensor mixed) const = 0;
  // Whether later tokens need anything from mix().
  [[nodiscard]] virtual bool writes_cache() const { return true; }
};

// The half that treats each row alone.
class FeedForward : public Block {
 public:
  virtual Tensor operator()(const Rows& rows, Tensor x) const = 0;
};

}  // namespace graft
