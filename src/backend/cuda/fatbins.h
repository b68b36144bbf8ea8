#pragma once

#include <string_view>
#include <vector>

namespace graft::cuda {

// The fatbin that nvcc built from one .cu file.
struct Fatbin {
  std::string_view name;
  const void* image = nullptr;
};

std::vector<Fatbin> embedded_fatbins();

}  // namespace graft::cuda
