#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

namespace graft {

// A view of a decoded image: rows from the top, each pixel as red, green and blue bytes.
struct Pixels {
  int width = 0;
  int height = 0;
  std::span<const std::uint8_t> rgb;
};

// How a model's prompts hold images.
struct ImageTokens {
  // The text that stands for one image, as the chat template writes it.
  std::string marker;
  // The token whose embeddings an image's features replace, and its id if config.json gives it.
  std::string feature_token;
  std::optional<std::int32_t> feature_token_id;
  // The marker with what the chat template puts around it, for templates that take only strings.
  std::string placeholder;
};

struct ImageInfo {
  // What takes the place of the marker, before the prompt is tokenized.
  std::string text;
  // The number of feature tokens in `text`. Other tokens may come between them.
  int num_tokens = 0;
};

// An image as a model's tower takes it, resized and cut into tiles. It is made by
// Engine::prepare_image and valid for that engine alone. It is immutable, and any number of
// requests may share it.
class Image {
 public:
  Image() = default;
  Image(const Image&) = delete;
  Image& operator=(const Image&) = delete;
  virtual ~Image() = default;

  [[nodiscard]] virtual const ImageInfo& info() const = 0;
};

}  // namespace graft
