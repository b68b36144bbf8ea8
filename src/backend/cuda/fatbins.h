#pragma once

#include <string_view>
#include <vector>

namespace graft::cuda {

// What nvcc made of one file of kernels.
struct Fatbin {
  std::string_view name;
  const void* image = nullptr;
};

std::vector<Fatbin> embedded_fatbins();

}  // namespace graft::cuda
