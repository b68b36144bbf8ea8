#pragma once

#include <dlfcn.h>

#include <nlohmann/json.hpp>

#include "backend/cuda/cuda_backend.h"
#include "simulator/counters.h"

namespace graft::test {

// Null on a real driver.
template <class Function>
Function* simulator_function(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
}

inline bool is_simulated() { return simulator_function<void>("graft_sim_report") != nullptr; }

// With `profiles`, each kernel that runs from now on is profiled too.
inline void reset_counters(bool profiles) {
  simulator_function<decltype(graft_sim_reset_counters)>("graft_sim_reset_counters")(profiles ? 1
                                                                                              : 0);
}

inline nlohmann::json read_counters() {
  return nlohmann::json::parse(
      simulator_function<decltype(graft_sim_report)>("graft_sim_report")());
}

// The simulator's report on the ops that `work` calls, with a profile of each kernel.
template <class Work>
nlohmann::json count_work(cuda::CudaBackend& backend, const Work& work) {
  const auto finish = [&] {
    backend.submit();
    const cuda::Device::Current current(backend.device());
    cuda::driver().cuStreamSynchronize(backend.device().compute_stream());
  };
  finish();
  reset_counters(true);
  work();
  finish();
  nlohmann::json report = read_counters();
  reset_counters(false);
  return report;
}

}  // namespace graft::test
