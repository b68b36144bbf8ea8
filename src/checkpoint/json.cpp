#include "checkpoint/json.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <string>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

// Copying and printing a value recurse on its depth.
constexpr int kMaxDepth = 64;

// The end of the string literal that opens at `start`.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  std::size_t i = start + 1;
  while (i < text.size() && text[i] != '"') i += text[i] == '\\' ? 2 : 1;
  return std::min(i + 1, text.size());
}

// Puts quotes around Python's words for numbers that are not finite, and checks the depth.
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

}  // namespace

Json parse_json_object(std::string_view text, std::string_view file_name) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    throw CheckpointError(Fault::kInvalidConfig, std::string(file_name),
                          fmt::format("{}: the file is in UTF-16. Save it as UTF-8.", file_name));
  }
  Json value;
  try {
    value = Json::parse(make_standard(text, file_name));
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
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
