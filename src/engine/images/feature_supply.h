#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/followers.h"
#include "engine/scheduling/sequence.h"
#include "vision/vision.h"

namespace graft {

// Gets each running sequence the features of the next image that it has to compute. It encodes one
// image at a time, in stages, so that steps can run in between. An asynchronous backend is fast
// enough to take all the stages of a tile at once.
class FeatureSupply {
 public:
  // A cached prefix ends with a block, and so seldom with an image. Lest another question about an
  // image cost the whole tower for its last few tokens, this much of the latest features is kept.
  static constexpr std::size_t kRecentBytes = std::size_t{64} << 20;

  // `vision` may be null if no sequence has images, and `followers` if there are none.
  FeatureSupply(const Vision* vision, Backend& backend, bool keeps_recent, Followers* followers)
      : vision_(vision), backend_(backend), keeps_recent_(keeps_recent), followers_(followers) {}

  // Hands out recent features, and runs a stage for those who lack theirs. Returns whether there
  // was anything to do.
  bool work_for(std::span<Sequence* const> running);
  // Gives up the image in progress, and returns who was waiting for it.
  std::vector<RequestId> cancel();

  void forget(const PromptImages& images);
  void forget_all() { recent_.clear(); }

 private:
  using Features = std::shared_ptr<const OwnedTensor>;

  struct Job {
    Digest key;
    std::shared_ptr<const LoraAdapter> adapter;  // keeps the encoder's alive
    ImageEncoder encoder;
    std::vector<RequestId> awaited_by;
  };

  Features recall(const Digest& key);
  void run_stage(std::span<Sequence* const> lacking);
  void remember(const Digest& key, Features features);

  const Vision* vision_;
  Backend& backend_;
  bool keeps_recent_;
  Followers* followers_;
  std::optional<Job> job_;
  std::list<std::pair<Digest, Features>> recent_;  // the latest first
};

}  // namespace graft
