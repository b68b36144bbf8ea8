#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace graft {

struct AdapterInfo {
  int rank = 0;  // the largest of any module
  int num_modules = 0;
  std::size_t size_bytes = 0;
  std::vector<std::string> warnings;
};

// A loaded PEFT adapter, made by Engine::load_adapter and valid for that engine alone. It is
// immutable, no longer needs its files, and is freed with its last handle.
class Adapter {
 public:
  Adapter() = default;
  Adapter(const Adapter&) = delete;
  Adapter& operator=(const Adapter&) = delete;
  virtual ~Adapter() = default;

  [[nodiscard]] virtual const AdapterInfo& info() const = 0;
};

}  // namespace graft
