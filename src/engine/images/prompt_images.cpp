#include "engine/images/prompt_images.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>

#include "graft/errors.h"
#include "vision/vision.h"

namespace graft {

int PlacedImage::num_tokens_before(int index) const {
  int count = 0;
  for (const TokenRange& run : runs) count += std::clamp(index, run.begin, run.end) - run.begin;
  return count;
}

Position PromptImages::position_of(int index) const {
  if (index < std::ssize(positions)) return positions[index];
  const int last = static_cast<int>(positions.size()) - 1;
  const int position = positions.empty() ? index : positions.back()[0] + index - last;
  return {position, position, position};
}

int PromptImages::chunk_end(int begin, int end) const {
  for (const PlacedImage& image : placed) {
    if (image.end() > begin && !image.features) end = std::min(end, std::max(begin, image.begin()));
  }
  if (end == begin) return end;
  for (const TokenRange& run : whole) {
    if (run.begin < end && end < run.end) return run.begin > begin ? run.begin : run.end;
  }
  return end;
}

PlacedImage* PromptImages::advance_to(int index) {
  for (PlacedImage& image : placed) {
    if (image.end() > index) return &image;
    image.features.reset();
  }
  return nullptr;
}

void PromptImages::drop_features() {
  for (PlacedImage& image : placed) image.features.reset();
}

std::vector<PlacedImage> place_images(std::span<const std::shared_ptr<const TiledImage>> images,
                                      std::span<const TokenId> prompt, TokenId feature_token_id) {
  std::int64_t num_needed = 0;
  for (const auto& image : images) num_needed += image->info().num_tokens;
  if (const auto num_found = std::ranges::count(prompt, feature_token_id);
      num_found != num_needed) {
    throw RequestError(fmt::format(
        "images need {} image tokens (id {}), but the prompt has {}. Give it one marker for each "
        "image, and no image token besides.",
        num_needed, feature_token_id, num_found));
  }

  std::vector<PlacedImage> placed;
  int index = 0;
  for (const auto& image : images) {
    std::vector<TokenRange>& runs = placed.emplace_back(PlacedImage{image}).runs;
    for (int num_left = image->info().num_tokens; num_left > 0; ++index) {
      if (prompt[index] != feature_token_id) continue;
      if (runs.empty() || runs.back().end != index) runs.push_back({index, index});
      ++runs.back().end;
      --num_left;
    }
  }
  return placed;
}

std::vector<Position> grid_positions(std::span<const PlacedImage> images, int num_prompt_tokens) {
  std::vector<Position> positions;
  int next = 0;
  const auto add_text_up_to = [&](int end) {
    for (; std::ssize(positions) < end; ++next) positions.push_back({next, next, next});
  };
  for (const PlacedImage& placed : images) {
    if (placed.runs.size() > 1) {
      throw RequestError(fmt::format(
          "images: the tokens of one are parted at index {} of the prompt. Keep them together.",
          placed.runs.front().end));
    }
    add_text_up_to(placed.begin());
    const Size grid = placed.image->grid();
    for (int i = 0; i < placed.end() - placed.begin(); ++i) {
      positions.push_back({next, next + i / grid.width, next + i % grid.width});
    }
    next += std::max(grid.width, grid.height);
  }
  add_text_up_to(num_prompt_tokens + 1);
  return positions;
}

}  // namespace graft
