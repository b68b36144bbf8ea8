#include "models/mrope.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace graft {
namespace {

constexpr const char* kSectionKey = "mrope_section";

std::vector<int> read_sections(const Config& rope, const std::vector<int>& fallback) {
  std::vector<int> sections = rope.find<std::vector<int>>(kSectionKey).value_or(fallback);
  if (sections.size() != 3 || std::ranges::min(sections) < 0) {
    rope.fail(kSectionKey, "must list three sizes. Correct it.");
  }
  return sections;
}

}  // namespace

std::vector<int> read_sectioned_axes(const Config& rope, int num_frequencies,
                                     const std::vector<int>& fallback) {
  const std::vector<int> sections = read_sections(rope, fallback);
  if (std::accumulate(sections.begin(), sections.end(), std::int64_t{0}) != num_frequencies) {
    rope.fail(kSectionKey, fmt::format("must add up to {}, which is half of a head. Correct it.",
                                       num_frequencies));
  }
  std::vector<int> axes;
  for (int axis = 0; axis < 3; ++axis) axes.insert(axes.end(), sections[axis], axis);
  return axes;
}

std::vector<int> read_interleaved_axes(const Config& rope, int num_frequencies,
                                       const std::vector<int>& fallback) {
  const std::vector<int> sections = read_sections(rope, fallback);
  std::vector<int> axes(num_frequencies);
  for (int i = 0; i < num_frequencies; ++i) axes[i] = i / 3 < sections[i % 3] ? i % 3 : 0;
  return axes;
}

}  // namespace graft
