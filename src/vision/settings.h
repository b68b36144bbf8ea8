#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/side_configs.h"

namespace graft {

// An image processor's settings: those stored with the checkpoint, overridden by any number of
// mm_processor_kwargs. It records which keys were read. Every failure is a CheckpointError.
class ProcessorSettings {
 public:
  // The alternative names of one setting, in order of precedence. "size.height" is a nested key.
  using Names = std::initializer_list<std::string_view>;

  explicit ProcessorSettings(Config stored) : stored_(std::move(stored)) {}
  // From whichever file transformers would read, if there is one.
  static std::optional<ProcessorSettings> read(const SideConfigs& side_configs);

  // The keys of this JSON text override all earlier settings. The text may be empty.
  void override_with(const std::string& mm_processor_kwargs);
  // Ignores the stored value of settings that transformers' processors override with their own
  // defaults on every call.
  void ignore_stored(Names names) { ignored_.insert(names.begin(), names.end()); }

  template <class T>
  T get(Names names, T fallback) {
    const std::optional<Place> place = find(names);
    return place ? place->config.require<T>(place->key) : std::move(fallback);
  }
  int get_between(Names names, int fallback, int low, int high);
  // Fails if the setting is there with another value than the tower was built for.
  void require_equal(Names names, int expected);

  // Fails, naming the setting as it was spelled in its source. `problem` continues the sentence.
  [[noreturn]] void fail(Names names, std::string_view problem);
  // Fails if mm_processor_kwargs has a key that nothing read, and that could matter to images.
  void require_all_read() const;

 private:
  struct Place {
    Config config;
    std::string key;
  };

  std::optional<Place> find(Names names);

  Config stored_;
  std::vector<Config> overrides_;  // highest precedence first
  std::set<std::string, std::less<>> ignored_;
  std::set<std::string, std::less<>> read_;
};

}  // namespace graft
