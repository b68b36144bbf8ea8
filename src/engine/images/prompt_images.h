#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"

namespace graft {

class TiledImage;

// The longest run of image tokens with bidirectional attention, which one step must compute
// together. Gemma 4's longest is 1,120.
inline constexpr int kMaxWholeImageTokens = 1280;

// An image and the prompt tokens that it fills.
struct PlacedImage {
  std::shared_ptr<const TiledImage> image;
  std::vector<TokenRange> runs;  // the tokens that its features replace, in order
  Digest key;                    // hashes everything that affects the features
  // [tokens, hidden size]. Null until they are made, and again once they have been used.
  std::shared_ptr<const OwnedTensor> features;

  [[nodiscard]] int begin() const { return runs.front().begin; }
  [[nodiscard]] int end() const { return runs.back().end; }
  // How many of its tokens come before `index`, which is also that token's row of the features.
  [[nodiscard]] int num_tokens_before(int index) const;
};

// A prompt's images, and their effects on chunking and on RoPE positions.
struct PromptImages {
  std::vector<PlacedImage> placed;  // in order
  std::vector<TokenRange> whole;    // runs with bidirectional attention, which no chunk may split
  // The RoPE positions of the prompt's tokens and of the first output token. Empty if each token's
  // position is its index.
  std::vector<Position> positions;

  [[nodiscard]] Position position_of(int index) const;

  // Adjusts the end of the chunk [begin, end) so that it stops before any image without features
  // and splits no run in `whole`. The result exceeds `end` only if the chunk starts in such a run.
  [[nodiscard]] int chunk_end(int begin, int end) const;

  // Frees the features that no token from `index` on needs. Returns the next image, or null.
  PlacedImage* advance_to(int index);
  void drop_features();
};

// Assigns the prompt's `feature_token_id` tokens to the images, in order. Throws RequestError
// unless the prompt has exactly as many as the images need.
std::vector<PlacedImage> place_images(std::span<const std::shared_ptr<const TiledImage>> images,
                                      std::span<const TokenId> prompt, TokenId feature_token_id);

// M-RoPE positions. An image that starts at position s gives its tokens (s, s + row, s + column),
// and text resumes at s + max(rows, columns). Throws RequestError if an image's tokens are not
// contiguous.
std::vector<Position> grid_positions(std::span<const PlacedImage> images, int num_prompt_tokens);

}  // namespace graft
