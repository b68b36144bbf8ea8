#include "base/pattern.h"

#include <fmt/format.h>

#include <array>
#include <new>

#include "base/text.h"
#include "graft/errors.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

namespace graft {
namespace {

// Backtracking steps for one name. It stops a pattern that would take exponential time.
constexpr std::uint32_t kMatchLimit = 10'000'000;

// As in Python, classes are Unicode's and \uXXXX is a character.
constexpr std::uint32_t kSyntax = PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF | PCRE2_ALT_BSUX;

PCRE2_SPTR units_of(std::string_view text) {
  return reinterpret_cast<PCRE2_SPTR>(text.empty() ? "" : text.data());
}

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(error, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// Python reads {,n} as {0,n}. PCRE2 before 10.43 would silently match it as plain text.
bool omits_lower_bound(std::string_view expression) {
  for (std::size_t i = 0; i < expression.size(); i += expression[i] == '\\' ? 2 : 1) {
    if (expression.substr(i).starts_with("{,")) return true;
  }
  return false;
}

}  // namespace

struct Pattern::Compiled {
  std::string description;  // for errors
  std::shared_ptr<pcre2_code> code;
  std::shared_ptr<pcre2_match_context> limits;

  [[noreturn]] void refuse(std::string_view cause) const {
    throw CheckpointError(
        fmt::format("{}: {}. Simplify it, or list the modules by name.", description, cause));
  }

  [[nodiscard]] bool matches(std::string_view name, std::uint32_t anchors) const {
    const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data(
        pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    if (!data) throw std::bad_alloc();
    const int result =
        pcre2_match(code.get(), units_of(name), name.size(), 0, anchors, data.get(), limits.get());
    if (result < 0 && result != PCRE2_ERROR_NOMATCH) {
      refuse(fmt::format("{} on '{}'", message_of(result), printable(name)));
    }
    return result >= 0;
  }
};

Pattern::Pattern(const std::string& expression, std::string_view where) {
  Compiled compiled{fmt::format("{}: cannot use the pattern '{}'", where, printable(expression))};
  if (omits_lower_bound(expression)) compiled.refuse("{,n} must be written as {0,n}");
  int error = 0;
  PCRE2_SIZE offset = 0;
  compiled.code = {
      pcre2_compile(units_of(expression), expression.size(), kSyntax, &error, &offset, nullptr),
      pcre2_code_free};
  if (!compiled.code) compiled.refuse(fmt::format("{} at byte {}", message_of(error), offset));
  compiled.limits = {pcre2_match_context_create(nullptr), pcre2_match_context_free};
  if (!compiled.limits) throw std::bad_alloc();
  pcre2_set_match_limit(compiled.limits.get(), kMatchLimit);
  compiled_ = std::make_shared<const Compiled>(std::move(compiled));
}

bool Pattern::matches_whole(std::string_view name) const {
  return compiled_->matches(name, PCRE2_ANCHORED | PCRE2_ENDANCHORED);
}

bool Pattern::matches_start(std::string_view name) const {
  return compiled_->matches(name, PCRE2_ANCHORED);
}

bool Pattern::occurs_in(std::string_view name) const { return compiled_->matches(name, 0); }

}  // namespace graft
