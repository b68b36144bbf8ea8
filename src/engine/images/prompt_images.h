#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"

namespace graft {

class TiledImage;

// The longest run of image tokens that a step is ready to take whole. Gemma 4's is 1,120.
inline constexpr int kMaxWholeImageTokens = 1280;

// An image at its place in a prompt.
struct PlacedImage {
  std::shared_ptr<const TiledImage> image;
  std::vector<TokenRange> runs;  // the tokens that its features replace, in order
  Digest key;                    // covers all that shapes the features
  // [tokens, hidden size]. Null until they are made, and again once they have been used.
  std::shared_ptr<const OwnedTensor> features;

  [[nodiscard]] int begin() const { return runs.front().begin; }
  [[nodiscard]] int end() const { return runs.back().end; }
  // How many of its tokens come before `index`, which is also that token's row of the features.
  [[nodiscard]] int num_tokens_before(int index) const;
};

// A prompt's images, and what follows from them for its tokens.
struct PromptImages {
  std::vector<PlacedImage> placed;  // in order
  std::vector<TokenRange> whole;    // the runs that no step may end in
  // Empty, or one for each token of the prompt and the next, if images move them from their index.
  std::vector<Position> positions;

  [[nodiscard]] Position position_of(int index) const;

  // Where a chunk that would be [begin, end) has to end: before an image that has no features, and
  // outside the whole runs. That is beyond `end` only if it starts in such a run.
  [[nodiscard]] int chunk_end(int begin, int end) const;

  // Frees the features that no token from `index` on needs. Returns the next image, or null.
  PlacedImage* move_on_to(int index);
  void drop_features();
};

// Gives each image in turn the next of the tokens that are `feature_token_id`. Throws RequestError
// unless that uses up both.
std::vector<PlacedImage> place_images(std::span<const std::shared_ptr<const TiledImage>> images,
                                      std::span<const TokenId> prompt, TokenId feature_token_id);

// An image whose first token would be at s takes (s, s + row, s + column), and text goes on after
// the largest of those. Throws RequestError if an image is in several runs.
std::vector<Position> grid_positions(std::span<const PlacedImage> images, int num_prompt_tokens);

}  // namespace graft
