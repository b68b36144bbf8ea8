#include "backend/cuda/open.h"

#include <fmt/format.h>

#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/self_test.h"

namespace graft::cuda {
namespace {

// The fastest path that passed the self-test, and why the faster ones did not.
struct Verdict {
  Path path = Path::kPlain;
  std::vector<std::string> warnings;
};

std::vector<Path> paths_to_try(const Gpu& gpu, bool is_float32) {
  if (is_float32) return {Path::kPlain};
  if (gpu.architecture == 90) return {Path::kWgmma, Path::kMma, Path::kPlain};
  return {Path::kMma, Path::kPlain};
}

Verdict test_gpu(const std::shared_ptr<Device>& device, bool is_float32) {
  Verdict verdict;
  std::string message;
  for (const Path path : paths_to_try(device->gpu(), is_float32)) {
    CudaBackend backend(device, path);
    const auto failure = run_self_test(backend);
    if (!failure) return {path, verdict.warnings};
    message = fmt::format("On the {}, graft's {} kernels fail the self-test: {}.",
                          device->gpu().name, name_of(path), *failure);
    verdict.warnings.push_back(message + " Slower ones are used. Please report this.");
  }
  throw DeviceError(message + " Please report this, and use --device cpu meanwhile.");
}

struct TestedGpu {
  std::shared_ptr<Device> device;
  Verdict verdict;
};

// Opens and tests the GPU on a separate thread, which is detached if the driver or a kernel hangs.
// So the thread must not refer to anything that the caller owns.
TestedGpu start_in_time(const OpenOptions& options, const std::optional<Verdict>& known) {
  std::packaged_task<TestedGpu()> start([options, known] {
    const auto device = std::make_shared<Device>(options.index % count_gpus());
    return TestedGpu{device, known ? *known : test_gpu(device, options.is_float32)};
  });
  std::future<TestedGpu> started = start.get_future();
  std::thread thread(std::move(start));
  if (started.wait_for(options.time_limit) == std::future_status::timeout) {
    thread.detach();
    throw DeviceError(fmt::format(
        "The GPU did not finish its self-test within {} s. Check it with nvidia-smi, or allow more "
        "time with GRAFT_SELF_TEST_SECONDS.",
        options.time_limit.count()));
  }
  thread.join();
  return started.get();
}

// A GPU that has passed is not tested again in this process.
TestedGpu start_tested(const OpenOptions& options) {
  static std::mutex mutex;
  static std::map<std::pair<int, bool>, std::optional<Verdict>> verdicts;
  const std::lock_guard lock(mutex);
  std::optional<Verdict>& verdict = verdicts[{options.index, options.is_float32}];
  TestedGpu tested = start_in_time(options, verdict);
  verdict = tested.verdict;
  return tested;
}

}  // namespace

Opened open_gpu(const OpenOptions& options) {
  auto [device, verdict] = start_tested(options);
  auto backend = std::make_unique<CudaBackend>(device, verdict.path);
  backend->stream().tuning.uses_graphs = options.uses_graphs;
  verdict.warnings.push_back(fmt::format(
      "graft's CUDA backend is simulated only: its tests have not been run on a real sm_{} GPU. "
      "`graft check` compares it with the reference on your model, and --device cpu avoids it.",
      device->gpu().architecture));
  return {std::move(backend), device->gpu(), count_gpus(), verdict.warnings};
}

}  // namespace graft::cuda
