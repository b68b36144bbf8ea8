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

// The simulator's report on the ops that `work` calls, with a profile of each kernel.
template <class Work>
nlohmann::json count_work(cuda::CudaBackend& backend, const Work& work) {
  const auto finish = [&] {
    backend.submit();
    const cuda::Device::Current current(backend.device());
    cuda::driver().cuStreamSynchronize(backend.device().compute_stream());
  };
  const auto reset =
      simulator_function<decltype(graft_sim_reset_counters)>("graft_sim_reset_counters");
  finish();
  reset(1);
  work();
  finish();
  auto report =
      nlohmann::json::parse(simulator_function<decltype(graft_sim_report)>("graft_sim_report")());
  reset(0);
  return report;
}

}  // namespace graft::test
