#include "checkpoint/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cmath>
#include <limits>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/file_bytes.h"
#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

// Each overload returns null on success, or else a description of the expected type.

const char* convert(const Json& value, bool& out) {
  if (!value.is_boolean()) return "true or false";
  out = value.get<bool>();
  return nullptr;
}

const char* convert(const Json& value, double& out) {
  if (!value.is_number()) return "a number";
  out = value.get<double>();
  return nullptr;
}

const char* convert(const Json& value, int& out) {
  double number = 0;
  if (convert(value, number) != nullptr || number != std::floor(number) ||
      std::abs(number) > std::numeric_limits<int>::max()) {
    return "a whole number below 2^31";
  }
  out = static_cast<int>(number);
  return nullptr;
}

const char* convert(const Json& value, std::string& out) {
  if (!value.is_string()) return "a string";
  out = value.get<std::string>();
  return nullptr;
}

template <class T>
const char* convert(const Json& value, std::vector<T>& out) {
  if (!value.is_array()) return convert(value, out.emplace_back());
  for (const Json& item : value) {
    if (const char* expected = convert(item, out.emplace_back())) return expected;
  }
  return nullptr;
}

std::string show(const Json& value) { return printable(value.dump()); }

// As in vLLM, nested configs are merged key by key, but quantization_config is replaced whole.
void apply_patch(const Json& patch, Json& config) {
  for (const auto& item : patch.items()) {
    Json& value = config[item.key()];
    const bool is_nested = item.key().ends_with("_config") && item.key() != "quantization_config";
    if (is_nested && value.is_object() && item.value().is_object()) {
      apply_patch(item.value(), value);
    } else {
      value = item.value();
    }
  }
}

}  // namespace

struct Config::File {
  std::string name;
  Json root;
  std::mutex mutex;
  std::set<std::string> assumed;
};

Config::Config(std::shared_ptr<File> file, const Json* object, std::string prefix)
    : file_(std::move(file)), object_(object), prefix_(std::move(prefix)) {}

Config Config::read(const std::filesystem::path& file) {
  const auto contents = FileBytes::read(file);
  const auto bytes = contents->bytes();
  return parse({reinterpret_cast<const char*>(bytes.data()), bytes.size()}, contents->name());
}

std::optional<Config> Config::read_if_present(const std::filesystem::path& file) {
  // A dangling link is a broken download, not an absent file.
  std::error_code error;
  if (!std::filesystem::exists(std::filesystem::symlink_status(file, error))) return std::nullopt;
  return read(file);
}

Config Config::parse(std::string_view text, std::string file_name) {
  auto file = std::make_shared<File>();
  file->root = parse_json_object(text, file_name);
  file->name = std::move(file_name);
  const Json* root = &file->root;
  return {std::move(file), root, ""};
}

Config Config::patched(std::string_view changes, std::string_view option) const {
  if (changes.empty()) return *this;
  const Json patch = Json::parse(changes, nullptr, false);
  if (!patch.is_object()) {
    throw OptionError(
        fmt::format(R"({} is '{}', where a JSON object such as {{"key": 1}} is expected.)", option,
                    printable(changes)));
  }
  if (patch.empty()) return *this;
  auto file = std::make_shared<File>();
  file->name = fmt::format("{} with {}", file_->name, option);
  file->root = *object_;
  apply_patch(patch, file->root);
  const Json* root = &file->root;
  return {std::move(file), root, prefix_};
}

const Json* Config::value_of(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::contains(std::string_view key) const { return object_->contains(std::string(key)); }

bool Config::has(std::string_view key) const { return value_of(key) != nullptr; }

bool Config::is_blank(std::string_view key) const {
  const Json* value = value_of(key);
  return value == nullptr || value->empty() || *value == Json(false) || *value == Json("");
}

bool Config::is_object(std::string_view key) const {
  const Json* value = value_of(key);
  return value != nullptr && value->is_object();
}

bool Config::is_string(std::string_view key) const {
  const Json* value = value_of(key);
  return value != nullptr && value->is_string();
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> keys;
  for (const auto& item : object_->items()) keys.push_back(item.key());
  return keys;
}

template <class T>
std::optional<T> Config::find(std::string_view key) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  T result{};
  if (const char* expected = convert(*value, result)) {
    fail(key, fmt::format("is {}, where {} is expected. Correct it.", show(*value), expected));
  }
  return result;
}

Config Config::as_child(std::string_view key, const Json& value) const {
  if (!value.is_object()) {
    fail(key, fmt::format("is {}, where an object is expected. Correct it.", show(value)));
  }
  return {file_, &value, fmt::format("{}{}.", prefix_, key)};
}

std::optional<Config> Config::child(std::string_view key) const {
  const Json* value = value_of(key);
  if (value == nullptr) return std::nullopt;
  return as_child(key, *value);
}

std::vector<std::pair<std::string, Config>> Config::children() const {
  std::vector<std::pair<std::string, Config>> all;
  for (const auto& item : object_->items()) {
    if (!item.value().is_null()) all.emplace_back(item.key(), as_child(item.key(), item.value()));
  }
  return all;
}

template <class T>
T Config::require(std::string_view key) const {
  if (auto value = find<T>(key)) return *std::move(value);
  fail(key, "is missing. Add it, or download the file again.");
}

template <class T>
T Config::get(std::string_view key, T fallback) const {
  if (auto value = find<T>(key)) return *std::move(value);
  const std::lock_guard lock(file_->mutex);
  file_->assumed.insert(fmt::format("{}{} = {}", printable(prefix_), key, fallback));
  return fallback;
}

std::vector<std::string> Config::assumed_values() const {
  const std::lock_guard lock(file_->mutex);
  return {file_->assumed.begin(), file_->assumed.end()};
}

std::string Config::where(std::string_view key) const {
  return fmt::format("{}: '{}{}'", file_->name, printable(prefix_), printable(key));
}

void Config::fail(std::string_view key, std::string_view problem, Fault fault) const {
  throw CheckpointError(fault, prefix_ + std::string(key),
                        fmt::format("{} {}", where(key), problem));
}

const std::string& Config::file_name() const { return file_->name; }

// NOLINTBEGIN(bugprone-macro-parentheses): T is a type
#define GRAFT_CONFIG_TYPE(T)                                         \
  template std::optional<T> Config::find<T>(std::string_view) const; \
  template T Config::require<T>(std::string_view) const;             \
  template T Config::get<T>(std::string_view, T) const;
// NOLINTEND(bugprone-macro-parentheses)
GRAFT_CONFIG_TYPE(bool)
GRAFT_CONFIG_TYPE(int)
GRAFT_CONFIG_TYPE(double)
GRAFT_CONFIG_TYPE(std::string)
GRAFT_CONFIG_TYPE(std::vector<int>)
GRAFT_CONFIG_TYPE(std::vector<double>)
GRAFT_CONFIG_TYPE(std::vector<std::string>)
#undef GRAFT_CONFIG_TYPE

}  // namespace graft
