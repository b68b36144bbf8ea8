#include "lora/rebase/fit_fold.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace graft {
namespace {

constexpr int kRefits = 4;
// A weight counts as unclipped within this fraction of its group's range. The margin is needed
// because the ends of the range are themselves quantized weights.
constexpr float kInside = 0.95F;
// A channel with fewer unclipped weights than this is fitted on all of its weights.
constexpr int kMinUnclipped = 8;
// The systematic error that a quantizer leaves in a fitted scale, however many rows are sampled.
constexpr double kBias = 0.01;
// A fit is noise if the mean of ((s - 1) / error)^2 is at most this. With true scales of 1, that
// mean is about 1.
constexpr double kMaxNoise = 4;

const GroupScales* groups_of(const CanonicalWeight& weight) {
  return std::visit(
      [](const auto& form) -> const GroupScales* {
        if constexpr (requires { form.scales; }) return &form.scales;
        return nullptr;
      },
      weight.form);
}

// The variance of one weight's quantization error: step^2 / 12 for integer formats, and
// proportional to value^2 for formats with non-uniform steps.
double rounding_variance(const CanonicalWeight& weight, int row, int col, double value) {
  if (const auto* ints = std::get_if<AffineIntForm>(&weight.form)) {
    const double step = ints->scales.values[product(ints->scales.group_of(col), weight.rows) + row];
    return step * step / 12;
  }
  const double share = std::holds_alternative<CodebookForm>(weight.form) ? 0.11 : 0.03;
  return share * share * value * value;
}

// The sums behind one channel's least squares for y = slope * x.
struct Sums {
  double xx = 0;
  double xy = 0;
  double xxxx = 0;
  double xxxy = 0;
  double xxyy = 0;
  int count = 0;

  void add(double x, double y) {
    xx += x * x;
    xy += x * y;
    xxxx += x * x * x * x;
    xxxy += x * x * x * y;
    xxyy += x * x * y * y;
    ++count;
  }
  [[nodiscard]] double slope() const { return xy / xx; }
  // White's standard error of the slope, valid even if large weights are quantized more coarsely.
  [[nodiscard]] double error() const {
    return std::sqrt(std::max(0.0, xxyy - 2 * slope() * xxxy + slope() * slope() * xxxx)) / xx;
  }
};

}  // namespace

FoldSample::FoldSample(const Fold& fold, const CanonicalWeight& original,
                       const CanonicalWeight& served)
    : num_channels_(fold.num_channels()) {
  const GroupScales* groups = groups_of(served);
  const auto group_of = [&](int col) { return groups != nullptr ? groups->group_of(col) : 0; };
  std::vector<float> x(served.cols);
  std::vector<float> y(served.cols);
  double variance = 0;
  double energy = 0;
  pairs_.reserve(product(original.rows, served.cols));
  for (int row = 0; row < original.rows; ++row) {
    dequantize_row(original, row, x);
    dequantize_row(served, row, y);
    std::vector<std::pair<float, float>> ranges(served.cols);
    for (int col = 0; col < served.cols; ++col) {
      auto& [low, high] = ranges[group_of(col)];
      low = std::min(low, y[col]);
      high = std::max(high, y[col]);
      variance += rounding_variance(served, row, col, y[col]);
      energy += double{y[col]} * y[col];
    }
    for (int col = 0; col < served.cols; ++col) {
      const auto [low, high] = ranges[group_of(col)];
      pairs_.push_back({x[col], y[col], low, high, fold.channel_of(col)});
    }
  }
  rounding_residual_ = energy > 0 ? std::sqrt(variance / energy) : 0;
}

// AWQ clips each group's largest weights, which biases the fit low in exactly the channels that it
// scaled up. Excluding weights by their served value would bias it too, since quantization error
// decides which of them land on the extremes. So a weight is excluded if its predicted value,
// original * guess, is outside its group's range. An empty `guess` excludes none.
FoldSample::Fit FoldSample::refit(std::span<const float> guess) const {
  std::vector<Sums> all(num_channels_);
  std::vector<Sums> unclipped(num_channels_);
  for (const Pair& pair : pairs_) {
    // In units of the group's range, so that a row of outliers counts no more than another.
    const double range = double{pair.high} - pair.low;
    if (range == 0) continue;
    const double x = pair.original / range;
    const double y = pair.served / range;
    all[pair.channel].add(x, y);
    if (guess.empty()) continue;
    const float predicted = pair.original * guess[pair.channel];
    if (predicted >= kInside * pair.low && predicted <= kInside * pair.high) {
      unclipped[pair.channel].add(x, y);
    }
  }
  Fit fit{std::vector<float>(num_channels_, 1.0F)};
  double deviation = 0;
  for (int channel = 0; channel < num_channels_; ++channel) {
    const bool has_enough = unclipped[channel].count >= kMinUnclipped && unclipped[channel].xx > 0;
    const Sums& sums = (has_enough ? unclipped : all)[channel];
    if (sums.xx == 0) continue;
    // Rebasing divides by the scale, so it is floored at its own standard error.
    const auto scale = static_cast<float>(std::max(sums.slope(), sums.error()));
    if (!std::isnormal(scale)) continue;
    fit.scales[channel] = scale;
    deviation += (scale - 1.0) * (scale - 1.0) / (sums.error() * sums.error() + kBias * kBias);
  }
  fit.is_noise = deviation <= kMaxNoise * num_channels_;
  return fit;
}

FoldSample::Fit FoldSample::fit() const {
  Fit best = refit({});
  for (int round = 0; round < kRefits; ++round) best = refit(best.scales);
  return best;
}

double FoldSample::residual(std::span<const float> scales) const {
  double error = 0;
  double energy = std::numeric_limits<double>::min();
  for (const Pair& pair : pairs_) {
    const double miss = pair.served - double{pair.original} * scales[pair.channel];
    error += miss * miss;
    energy += double{pair.served} * pair.served;
  }
  return std::sqrt(error / energy);
}

}  // namespace graft
