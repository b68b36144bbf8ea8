#include "vision/resize.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace graft {
namespace {

double kernel(Filter filter, double offset) {
  const double x = std::abs(offset);
  if (filter == Filter::kBilinear) return x < 1 ? 1 - x : 0;
  constexpr double kA = -0.5;
  if (x < 1) return ((kA + 2) * x - (kA + 3)) * x * x + 1;
  return x < 2 ? ((kA * x - 5 * kA) * x + 8 * kA) * x - 4 * kA : 0;
}

// The inputs that one output reads, from `first` on.
template <class Weight>
struct Taps {
  int first = 0;
  std::vector<Weight> weights;
};

Taps<double> exact_taps(int output, int num_inputs, double scale, Filter filter) {
  const double stretch = std::max(scale, 1.0);
  const double support = stretch * (filter == Filter::kBilinear ? 1 : 2);
  const double center = scale * (output + 0.5);
  // NOLINTBEGIN(bugprone-incorrect-roundings): torchvision truncates
  Taps<double> taps{std::max(static_cast<int>(center - support + 0.5), 0)};
  const int end = std::min(static_cast<int>(center + support + 0.5), num_inputs);
  // NOLINTEND(bugprone-incorrect-roundings)
  double sum = 0;
  for (int input = taps.first; input < end; ++input) {
    sum += taps.weights.emplace_back(kernel(filter, (input - center + 0.5) * (1 / stretch)));
  }
  for (double& weight : taps.weights) weight /= sum;
  return taps;
}

// Resamples one axis in fixed point, with as many bits as let the largest weight fit an int16.
class Axis {
 public:
  Axis(int num_inputs, int num_outputs, Filter filter) : taps_(num_outputs) {
    std::vector<Taps<double>> exact(num_outputs);
    double largest = 0;
    for (int i = 0; i < num_outputs; ++i) {
      exact[i] = exact_taps(i, num_inputs, static_cast<double>(num_inputs) / num_outputs, filter);
      largest = std::max(largest, *std::ranges::max_element(exact[i].weights));
    }
    while (bits_ < 22 && std::lround(std::ldexp(largest, bits_ + 1)) < (1 << 15)) ++bits_;
    for (int i = 0; i < num_outputs; ++i) {
      taps_[i].first = exact[i].first;
      for (const double weight : exact[i].weights) {
        taps_[i].weights.push_back(
            static_cast<std::int16_t>(std::lround(std::ldexp(weight, bits_))));
      }
    }
  }

  // `in` is [inputs, sums.size()], and `out` is [outputs, sums.size()]. `sums` is scratch.
  template <std::size_t kExtent>
  void apply(const std::uint8_t* in, std::uint8_t* out, std::span<int, kExtent> sums) const {
    for (const Taps<std::int16_t>& taps : taps_) {
      std::ranges::fill(sums, 1 << (bits_ - 1));
      const std::uint8_t* input = in + product(taps.first, sums.size());
      for (const int weight : taps.weights) {
        for (int& sum : sums) sum += weight * *input++;
      }
      for (const int sum : sums)
        *out++ = static_cast<std::uint8_t>(std::clamp(sum >> bits_, 0, 255));
    }
  }

 private:
  std::vector<Taps<std::int16_t>> taps_;
  int bits_ = 1;
};

Bitmap resize_width(const Pixels& pixels, int width, Filter filter) {
  const Axis axis(pixels.width, width, filter);
  Bitmap out({width, pixels.height});
  std::array<int, kNumChannels> sums{};
  for (int y = 0; y < pixels.height; ++y) {
    axis.apply(&pixels.rgb[product(y, pixels.width, kNumChannels)],
               &out.rgb[product(y, width, kNumChannels)], std::span(sums));
  }
  return out;
}

Bitmap resize_height(const Pixels& pixels, int height, Filter filter) {
  Bitmap out({pixels.width, height});
  std::vector<int> sums(product(pixels.width, kNumChannels));
  Axis(pixels.height, height, filter).apply(pixels.rgb.data(), out.rgb.data(), std::span(sums));
  return out;
}

}  // namespace

// An axis whose length is unchanged gets one tap of exactly 1 per output, so its pass is a copy.
Bitmap resize(const Pixels& pixels, Size size, Filter filter) {
  return resize_height(resize_width(pixels, size.width, filter).view(), size.height, filter);
}

Bitmap crop(const Pixels& pixels, const Box& box) {
  Bitmap out(box.size);
  const int width = std::min(box.size.width, pixels.width - box.left);
  const int height = std::min(box.size.height, pixels.height - box.top);
  for (int y = 0; y < height && width > 0; ++y) {
    const std::size_t first = product(box.top + y, pixels.width) + box.left;
    std::copy_n(&pixels.rgb[first * kNumChannels], product(width, kNumChannels),
                &out.rgb[product(y, box.size.width, kNumChannels)]);
  }
  return out;
}

}  // namespace graft
