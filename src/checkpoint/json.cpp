#include "checkpoint/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

// Limits nesting, because copying and printing a value are recursive.
constexpr int kMaxDepth = 64;

// The end of the string literal that opens at `start`.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  std::size_t i = start + 1;
  while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2 : 1;
  return std::min(i + 1, text.size());
}

// Quotes Python's NaN, Infinity and -Infinity to make standard JSON, and checks the nesting depth.
std::string make_standard(std::string_view text, std::string_view file_name) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  std::string standard;
  int depth = 0;
  for (std::size_t i = 0; i < text.size();) {
    const std::string_view rest = text.substr(i);
    const auto* word = std::ranges::find_if(kWords, [&](auto w) { return rest.starts_with(w); });
    if (word != kWords.end()) {
      standard += fmt::format("\"{}\"", *word);
      i += word->size();
      continue;
    }
    if (text[i] == ']' || text[i] == '}') --depth;
    if ((text[i] == '[' || text[i] == '{') && ++depth > kMaxDepth) {
      throw CheckpointError(
          Fault::kInvalidConfig, std::string(file_name),
          fmt::format(
              "{}: the JSON is nested more than {} deep. The file is corrupt; download it again.",
              file_name, kMaxDepth));
    }
    const std::size_t end = text[i] == '"' ? end_of_string(text, i) : i + 1;
    standard += text.substr(i, end - i);
    i = end;
  }
  return standard;
}

// Builds the ordered JSON in linear time. The library's own builder searches all earlier keys for
// each new one, which takes minutes for the index of a model with 100,000 tensors.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  explicit Builder(Json& root) : next_(&root) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_unsigned(number_unsigned_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*text*/) override { return add(value); }
  bool string(string_t& value) override { return add(std::move(value)); }
  bool binary(binary_t& /*value*/) override { return false; }
  bool start_object(std::size_t /*size*/) override { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  // For a duplicate key the last value wins, as in Python.
  bool key(string_t& name) override {
    Json::object_t::Container& members = open_.back().value->get_ref<Json::object_t&>();
    const auto [entry, is_new] = open_.back().index_of.try_emplace(name, members.size());
    if (is_new) members.emplace_back(name, nullptr);
    next_ = &members[entry->second].second;
    return true;
  }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    cause_ = error.what();
    return false;
  }
  [[nodiscard]] std::string_view cause() const { return cause_; }

 private:
  struct Open {
    Json* value;
    std::unordered_map<std::string, std::size_t> index_of;
  };

  bool add(Json value) {
    if (!open_.empty() && open_.back().value->is_array())
      next_ = &open_.back().value->emplace_back();
    *next_ = std::move(value);
    return true;
  }
  bool open(Json empty) {
    add(std::move(empty));
    open_.push_back({next_});
    return true;
  }
  bool close() {
    open_.pop_back();
    return true;
  }

  Json* next_;  // where the next value goes, unless the open container is an array
  std::vector<Open> open_;
  std::string cause_;
};

}  // namespace

Json parse_json_object(std::string_view text, std::string_view file_name) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw CheckpointError(Fault::kInvalidConfig, std::string(file_name),
                          fmt::format("{}: the file is in UTF-16. Save it as UTF-8.", file_name));
  }
  Json value;
  if (Builder builder(value); !Json::sax_parse(make_standard(text, file_name), &builder)) {
    const std::string_view cause = builder.cause();
    throw CheckpointError(Fault::kInvalidConfig, std::string(file_name),
                          fmt::format("{}: not valid JSON: {}. Correct it, or download it again.",
                                      file_name, printable(cause.substr(cause.find(']') + 2))));
  }
  if (!value.is_object()) {
    throw CheckpointError(
        Fault::kInvalidConfig, std::string(file_name),
        fmt::format("{}: holds a JSON {} where an object is expected. Download it again.",
                    file_name, value.type_name()));
  }
  return value;
}

}  // namespace graft
