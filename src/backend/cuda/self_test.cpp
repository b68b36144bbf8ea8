#include "backend/cuda/self_test.h"

#include <fmt/format.h>

#include <cmath>
#include <cstring>

#include "backend/cuda/trials.h"
#include "backend/reference/reference_backend.h"

namespace graft::cuda {
namespace {

// An FP16 operand has a relative error of up to 2^-11, and a trial rounds a few times in sequence.
// A wrong layout gives a relative error of about 1.
constexpr double kLargestRelativeError = 0.01;

double relative_error(const std::vector<float>& actual, const std::vector<float>& expected) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error / norm);
}

std::optional<std::string> run_trial(const Trial& trial, CudaBackend& gpu, Backend& reference) {
  const auto run = [&](const Tuning& tuning, bool in_pieces) {
    gpu.stream().tuning = tuning;
    return trial.run(gpu, in_pieces);
  };
  const std::vector<float> results = run({}, false);
  const double error = relative_error(results, trial.run(reference, false));
  if (!(error <= (trial.is_exact ? 0 : kLargestRelativeError))) {
    return fmt::format("{} differs from the CPU's by {:.2g} of its size", trial.name, error);
  }
  const auto differs = [&](const std::vector<float>& others) {
    return std::memcmp(results.data(), others.data(), results.size() * sizeof(float)) != 0;
  };
  if (differs(run({}, true))) return fmt::format("{} depends on the batch", trial.name);
  for (const Tuning& variant : trial.variants) {
    if (differs(run(variant, false))) return fmt::format("two variants of {} differ", trial.name);
  }
  return std::nullopt;
}

// Runs the same launches three times with different inputs. The last two runs replay a CUDA graph.
bool replays_graphs(CudaBackend& gpu) {
  const Arena::Scope scope(gpu.arena());
  const Tensor x = gpu.allocate(1, 1);
  for (const float value : {1.0F, 2.0F, 3.0F}) {
    gpu.write({&value, 1}, x);
    gpu.scale(x, 2);
    if (gpu.read(x).front() != 2 * value) return false;
  }
  return true;
}

}  // namespace

std::optional<std::string> run_self_test(CudaBackend& gpu) {
  ThreadPool one_thread(1);
  const auto reference = make_reference_backend(one_thread);
  for (const Trial& trial : self_test_trials()) {
    if (auto failure = run_trial(trial, gpu, *reference)) return failure;
  }
  gpu.stream().tuning = {};
  if (!replays_graphs(gpu)) return "a graph gives other results than its launches";
  return std::nullopt;
}

}  // namespace graft::cuda
