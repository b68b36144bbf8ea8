#pragma once

#include <memory>
#include <string>
#include <string_view>

namespace graft {

// A Python regular expression from a config file, to be matched against module names.
class Pattern {
 public:
  // Throws CheckpointError, starting with `where`, if the expression cannot be understood.
  Pattern(const std::string& expression, std::string_view where);

  // These throw CheckpointError if matching takes too many steps.
  [[nodiscard]] bool matches_whole(std::string_view name) const;  // re.fullmatch
  [[nodiscard]] bool matches_start(std::string_view name) const;  // re.match
  [[nodiscard]] bool occurs_in(std::string_view name) const;      // re.search

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace graft
