#include "base/pattern.h"

#include <fmt/format.h>

#include <regex>

#include "base/text.h"
#include "graft/errors.h"

namespace graft {
namespace {

// std::regex recurses on the length of the expression.
constexpr std::size_t kMaxExpressionBytes = 4096;

// libstdc++ can match without backtracking, so that no expression takes exponential time.
#ifdef __GLIBCXX__
constexpr auto kSyntax = std::regex::ECMAScript | std::regex_constants::__polynomial;
#else
constexpr auto kSyntax = std::regex::ECMAScript;
#endif

// Python's escapes that ECMAScript would silently read as plain letters.
bool has_python_only_escape(std::string_view expression) {
  for (std::size_t i = 0; i + 1 < expression.size(); ++i) {
    if (expression[i] != '\\') continue;
    const char escaped = expression[++i];
    if (escaped == 'A' || escaped == 'Z' || escaped == 'z') return true;
  }
  return false;
}

}  // namespace

struct Pattern::Compiled {
  std::regex regex;
};

Pattern::Pattern(const std::string& expression, std::string_view where) {
  const auto refuse = [&](std::string_view cause) {
    return CheckpointError(
        fmt::format("{}: cannot use the pattern '{}': {}. Write it with ordinary groups, classes "
                    "and anchors, or list the modules by name.",
                    where, printable(expression), cause));
  };
  if (expression.size() > kMaxExpressionBytes) throw refuse("it is too long");
  if (has_python_only_escape(expression)) throw refuse(R"(\A and \Z are not supported)");
  try {
    compiled_ = std::make_shared<const Compiled>(Compiled{std::regex(expression, kSyntax)});
  } catch (const std::regex_error& error) {
    throw refuse(error.what());
  }
}

bool Pattern::matches_whole(std::string_view name) const {
  return std::regex_match(name.begin(), name.end(), compiled_->regex);
}

bool Pattern::matches_start(std::string_view name) const {
  return std::regex_search(name.begin(), name.end(), compiled_->regex,
                           std::regex_constants::match_continuous);
}

bool Pattern::occurs_in(std::string_view name) const {
  return std::regex_search(name.begin(), name.end(), compiled_->regex);
}

}  // namespace graft
