#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/json.h"
#include "graft/errors.h"

namespace graft {

// One object in a JSON config file. It checks types, names the file and key in its errors, and
// records which defaults were used. Copies are cheap and may be used from several threads.
//
// T is bool, int, double or std::string, or a std::vector of the last three. A single value counts
// as a list of one. Every failure is a CheckpointError.
class Config {
 public:
  static Config read(const std::filesystem::path& file);
  static std::optional<Config> read_if_present(const std::filesystem::path& file);
  static Config parse(std::string_view text, std::string file_name);

  // A copy with the keys of the JSON object `changes`, which the user gave as `option`. A nested
  // model's config ("text_config") is changed key by key; any other value is replaced whole. Empty
  // text changes nothing. Throws OptionError if the text is not a JSON object.
  [[nodiscard]] Config patched(std::string_view changes, std::string_view option) const;

  // contains() is true if the key is present; has() also requires a value other than null.
  [[nodiscard]] bool contains(std::string_view key) const;
  [[nodiscard]] bool has(std::string_view key) const;
  // Whether it is absent, null, false, or an empty string, list or object.
  [[nodiscard]] bool is_blank(std::string_view key) const;
  [[nodiscard]] bool is_object(std::string_view key) const;
  [[nodiscard]] bool is_string(std::string_view key) const;
  // In file order.
  [[nodiscard]] std::vector<std::string> keys() const;

  // Nothing if the key is absent or null.
  template <class T>
  [[nodiscard]] std::optional<T> find(std::string_view key) const;
  [[nodiscard]] std::optional<Config> child(std::string_view key) const;
  // Every value that is not null as a child, with its key, in file order and in linear time.
  [[nodiscard]] std::vector<std::pair<std::string, Config>> children() const;

  template <class T>
  [[nodiscard]] T require(std::string_view key) const;

  // Returns `fallback` if the key is absent or null, and records it for assumed_values().
  template <class T>
  [[nodiscard]] T get(std::string_view key, T fallback) const;

  // An entry such as "rope_theta = 10000" for each fallback taken anywhere in this file.
  [[nodiscard]] std::vector<std::string> assumed_values() const;

  // Such as "model/config.json: 'quantization_config.bits'".
  [[nodiscard]] std::string where(std::string_view key) const;
  // Throws "<where> <problem>". `problem` continues the sentence and ends with the remedy.
  [[noreturn]] void fail(std::string_view key, std::string_view problem,
                         Fault fault = Fault::kInvalidConfig) const;

  [[nodiscard]] const std::string& file_name() const;
  [[nodiscard]] const Json& json() const { return *object_; }

 private:
  struct File;
  Config(std::shared_ptr<File> file, const Json* object, std::string prefix);

  [[nodiscard]] const Json* value_of(std::string_view key) const;
  [[nodiscard]] Config as_child(std::string_view key, const Json& value) const;

  std::shared_ptr<File> file_;
  const Json* object_;
  std::string prefix_;
};

}  // namespace graft
