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

// Runs the vision tower to give each running sequence the features of its next image. It encodes
// one image at a time, in stages, so that steps can run in between. An asynchronous backend (a GPU)
// is fast enough to run all the stages of a tile at once.
class FeatureSupply {
 public:
  // The size of the LRU cache of image features. A prefix cache hit ends on a block boundary, often
  // inside an image, so without this cache another question about the same image would rerun the
  // whole tower for the image's last few tokens.
  static constexpr std::size_t kRecentBytes = std::size_t{64} << 20;

  // `vision` may be null if no sequence has images, and `followers` if there are none.
  FeatureSupply(const Vision* vision, Backend& backend, bool keeps_recent, Followers* followers)
      : vision_(vision), backend_(backend), keeps_recent_(keeps_recent), followers_(followers) {}

  // Gives sequences their features from the LRU cache, and runs one encoder stage if any still lack
  // theirs. Returns whether there was anything to do.
  bool work_for(std::span<Sequence* const> running);
  // Abandons the image being encoded, and returns the requests that were waiting for it.
  std::vector<RequestId> cancel();

  void forget(const PromptImages& images);
  void forget_all() { recent_.clear(); }

 private:
  using Features = std::shared_ptr<const OwnedTensor>;

  struct Job {
    Digest key;
    std::shared_ptr<const LoraAdapter> adapter;  // keeps the encoder's adapter alive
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
