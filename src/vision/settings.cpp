#include "vision/settings.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

namespace graft {
namespace {

// Keys that can be ignored: they concern video, audio or transformers' implementation. Images
// always arrive as RGB.
constexpr auto kHarmlessKeys = std::to_array<std::string_view>(
    {"audio_kwargs", "device", "disable_grouping", "do_convert_rgb", "do_sample_frames", "fps",
     "images_kwargs", "max_frames", "min_frames", "num_frames", "return_tensors", "use_fast",
     "video_metadata", "videos_kwargs"});

}  // namespace

std::optional<ProcessorSettings> ProcessorSettings::read(const SideConfigs& side_configs) {
  std::optional<Config> stored = side_configs.find("processor_config.json");
  if (stored) stored = stored->child("image_processor");
  if (!stored) stored = side_configs.find("preprocessor_config.json");
  return stored ? std::optional(ProcessorSettings(*stored)) : std::nullopt;
}

void ProcessorSettings::override_with(const std::string& mm_processor_kwargs) {
  if (mm_processor_kwargs.empty()) return;
  const Config kwargs = Config::parse(mm_processor_kwargs, "mm_processor_kwargs");
  overrides_.insert(overrides_.begin(), kwargs);
  if (auto nested = kwargs.child("images_kwargs")) overrides_.insert(overrides_.begin(), *nested);
}

std::optional<ProcessorSettings::Place> ProcessorSettings::find(Names names) {
  for (const std::string_view name : names) read_.emplace(name.substr(0, name.find('.')));
  std::vector<Config> sources = overrides_;
  if (!ignored_.contains(*names.begin())) sources.push_back(stored_);
  for (const Config& source : sources) {
    for (const std::string_view name : names) {
      const std::size_t dot = name.find('.');
      const std::string_view outer = name.substr(0, dot);
      if (!source.has(outer)) continue;
      // A size may also be one number for all of its keys.
      if (dot == std::string_view::npos || !source.is_object(outer)) {
        return Place{source, std::string(outer)};
      }
      Place inner{source.child(outer).value(), std::string(name.substr(dot + 1))};
      if (inner.config.has(inner.key)) return inner;
    }
  }
  return std::nullopt;
}

int ProcessorSettings::get_between(Names names, int fallback, int low, int high) {
  const int value = get(names, fallback);
  if (value < low || value > high) {
    fail(names, fmt::format("is {}, but must be from {} to {}. Correct it.", value, low, high));
  }
  return value;
}

void ProcessorSettings::require_equal(Names names, int expected) {
  if (const int value = get(names, expected); value != expected) {
    fail(names, fmt::format("is {}, but the tower in config.json takes only {}. Correct it.", value,
                            expected));
  }
}

void ProcessorSettings::fail(Names names, std::string_view problem) {
  const Place place = find(names).value_or(Place{stored_, std::string(*names.begin())});
  place.config.fail(place.key, problem);
}

void ProcessorSettings::require_all_read() const {
  for (const Config& kwargs : overrides_) {
    for (const std::string& key : kwargs.keys()) {
      if (!kwargs.has(key) || read_.contains(key) || std::ranges::count(kHarmlessKeys, key) > 0) {
        continue;
      }
      kwargs.fail(key, fmt::format("is not a setting of this model's images. Remove it, or use {}.",
                                   fmt::join(read_, ", ")));
    }
  }
}

}  // namespace graft
