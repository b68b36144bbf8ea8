#pragma once

#include "engine/loading/memory_plan.h"
#include "layers/step.h"

namespace graft {

class TiledImage;

// The other tensor-parallel ranks, as rank 0's engine sees them. They must run the same ops in the
// same order as rank 0, which announces each piece of work just before doing its own share.
class Followers {
 public:
  Followers() = default;
  Followers(const Followers&) = delete;
  Followers& operator=(const Followers&) = delete;
  virtual ~Followers() = default;

  // Waits until all ranks have loaded, and updates `facts` to the worst case over the ranks.
  // Rethrows any rank's error.
  virtual void agree(const EngineInfo& info, MemoryFacts& facts) = 0;
  virtual void make_cache(const CacheSize& size) = 0;

  virtual void release_cache() = 0;
  virtual void allocate_cache() = 0;

  virtual void copy_blocks(const std::vector<BlockCopy>& copies) = 0;
  virtual void forward(const Step& step) = 0;
  // Computes logits for the latest forward pass's output rows, starting at `first_row`.
  virtual void logits(const Rows& rows, int first_row) = 0;
  // Runs Heads on `num_rows` rows of pooled hidden states.
  virtual void run_head(const LoraAdapter* adapter, Task task, const std::vector<float>& states,
                        int num_rows) = 0;
  virtual void begin_image(const TiledImage& image, const LoraAdapter* adapter) = 0;
  virtual void run_image_stage() = 0;
};

}  // namespace graft
