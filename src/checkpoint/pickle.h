#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <vector>

namespace graft {

// A value in a pickle, as inert data: imports and calls are recorded, never executed. Values may
// refer to each other in cycles.
struct Pickled {
  enum class Kind : std::uint8_t {
    kOther,         // None, or a float
    kInteger,       // `integer`, for a bool too
    kText,          // `text`
    kGlobal,        // `text` in `module`
    kSequence,      // `items` of a tuple or a list
    kDict,          // `items`: a key, its value, the next key...
    kCall,          // callee(arguments); `items` were set on the result, as on a dict
    kPersistentId,  // `arguments`
  };

  Kind kind = Kind::kOther;
  std::int64_t integer = 0;
  std::string_view text;
  std::string_view module;
  const Pickled* callee = nullptr;
  const Pickled* arguments = nullptr;
  std::vector<const Pickled*> items;
};

// A pickle of protocol 2 to 5, parsed in time and memory that its size bounds.
class Pickle {
 public:
  // `bytes` must outlive the object. Throws CheckpointError, naming `file_name`.
  Pickle(std::span<const std::byte> bytes, std::string_view file_name);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] const Pickled& root() const { return *root_; }
  [[nodiscard]] const std::deque<Pickled>& values() const { return values_; }
  // Where it ends in `bytes`.
  [[nodiscard]] std::size_t size_bytes() const { return size_bytes_; }

 private:
  std::deque<Pickled> values_;
  std::size_t size_bytes_ = 0;
  const Pickled* root_ = nullptr;
};

}  // namespace graft
