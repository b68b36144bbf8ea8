#pragma once

#include "engine/loading/memory_plan.h"
#include "layers/step.h"

namespace graft {

class TiledImage;

// Other processes that each hold a share of the model. They must run the same ops in the same order
// as this one, which tells them of each piece of work just before it does that itself.
class Followers {
 public:
  Followers() = default;
  Followers(const Followers&) = delete;
  Followers& operator=(const Followers&) = delete;
  virtual ~Followers() = default;

  // Waits until all have loaded, and makes `facts` hold for the one that has the least room. Throws
  // what any of them threw.
  virtual void agree(const EngineInfo& info, MemoryFacts& facts) = 0;
  virtual void make_cache(const CacheSize& size) = 0;

  virtual void copy_blocks(const std::vector<BlockCopy>& copies) = 0;
  virtual void forward(const Step& step) = 0;
  // For the rows from `first_row` on of what the latest forward pass gave.
  virtual void logits(const Rows& rows, int first_row) = 0;
  virtual void begin_image(const TiledImage& image, const LoraAdapter* adapter) = 0;
  virtual void run_image_stage() = 0;
};

}  // namespace graft
