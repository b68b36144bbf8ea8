#pragma once

#include <cstdint>
#include <vector>

#include "graft/engine.h"

namespace graft::test {

// Every tiny model has this id, and make_request() never uses it.
inline constexpr TokenId kImageToken = 319;

// Adds a picture to a request, before the last token of its prompt. All pictures have one size, so
// that only their pixels tell them apart.
template <class AnyEngine>
void insert_picture(AnyEngine& engine, int variant, Request& request) {
  constexpr int kWidth = 40;
  constexpr int kHeight = 24;
  std::vector<std::uint8_t> rgb(std::size_t{kWidth} * kHeight * 3);
  for (std::size_t i = 0; i < rgb.size(); ++i)
    rgb[i] = static_cast<std::uint8_t>(i * (3 + variant));
  const auto& image = request.images.emplace_back(engine.prepare_image({kWidth, kHeight, rgb}, {}));
  std::vector<TokenId>& prompt = request.prompt_token_ids;
  prompt.insert(prompt.end() - 1, image->info().num_tokens, kImageToken);
  request.image_token_id = kImageToken;
}

}  // namespace graft::test
