#include "tests/gpu.h"

#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>

#include "counters.h"

namespace graft::sim {

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* name = nullptr;
  cuGetErrorName(result, &name);
  throw std::runtime_error(std::string(name) + ": " + graft_sim_last_fault());
}

std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot read " + path);
  return (std::ostringstream() << file.rdbuf()).str();
}

std::string fatbin(const std::string& name) {
  return read_file(GRAFT_TEST_FATBINS "/" + name + ".fatbin");
}

Gpu::Gpu(std::map<std::string, std::string> environment) : environment_(std::move(environment)) {
  for (const auto& [name, value] : environment_) setenv(name.c_str(), value.c_str(), 1);
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context_, 0));
  check(cuCtxPushCurrent(context_));
  graft_sim_reset_counters(0);
}

Gpu::~Gpu() {
  cuCtxPopCurrent(nullptr);
  cuDevicePrimaryCtxRelease(0);
  for (const auto& [name, value] : environment_) unsetenv(name.c_str());
}

CUfunction load_kernel(const std::string& image, const std::string& name) {
  CUmodule module = nullptr;
  CUfunction kernel = nullptr;
  check(cuModuleLoadData(&module, image.data()));
  check(cuModuleGetFunction(&kernel, module, name.c_str()));
  return kernel;
}

CUdeviceptr allocate(size_t size_bytes) {
  CUdeviceptr address = 0;
  check(cuMemAlloc(&address, size_bytes));
  return address;
}

}  // namespace graft::sim
