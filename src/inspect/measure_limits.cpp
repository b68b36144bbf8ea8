#include <algorithm>
#include <atomic>
#include <cstring>

#include "backend/cpu/instruction_sets.h"
#include "base/arithmetic.h"
#include "base/buffer.h"
#include "base/process_limits.h"
#include "base/thread_pool.h"
#include "engine/loading/device_choice.h"
#include "engine/options.h"
#include "graft/inspect.h"
#include "inspect/gpu_limits.h"
#include "inspect/timing.h"

namespace graft {
namespace {

// Take the best of many short trials, since even on a busy machine some run undisturbed.
constexpr int kPeakTrials = 12;
constexpr double kPeakTrialSeconds = 0.004;
constexpr int kTasksPerThread = 16;

constexpr std::size_t kProbedBytes = std::size_t{1} << 30;  // well past any cache
constexpr std::size_t kChunkBytes = std::size_t{2} << 20;

double peak_rate(const cpu::KernelTable& kernels, cpu::Multiplier multiplier, ThreadPool& pool) {
  int rounds = 64;
  std::int64_t per_task = 0;
  const auto run_one = [&] { per_task = kernels.run_peak(multiplier, rounds); };
  // Any one call may be interrupted.
  const auto task_seconds = [&] { return std::min(seconds_of(run_one), seconds_of(run_one)); };
  while (task_seconds() < kPeakTrialSeconds / kTasksPerThread) rounds *= 2;

  const int num_tasks = kTasksPerThread * pool.num_threads();
  const auto task = [&](int /*index*/, int /*thread*/) { kernels.run_peak(multiplier, rounds); };
  double best = 0;
  for (int trial = 0; trial < kPeakTrials; ++trial) {
    const double seconds = seconds_of([&] { pool.run(num_tasks, task); });
    best = std::max(best, static_cast<double>(per_task) * num_tasks / seconds);
  }
  return best;
}

// Reads a chunk as several streams, and returns how many bytes that was. One load brings in a
// whole line. kLocality is as __builtin_prefetch has it.
template <int kLocality>
std::size_t read_chunk(const std::byte* chunk, int num_streams) {
  // An odd number of lines to a stream keeps the streams in different cache sets.
  const std::size_t length = kChunkBytes / num_streams - cpu::kLineBytes;
  for (std::size_t offset = 0; offset < length; offset += cpu::kLineBytes) {
    for (int stream = 0; stream < num_streams; ++stream) {
      const std::byte* line = chunk + stream * length + offset;
      __builtin_prefetch(line + cpu::kPrefetchBytes, 0, kLocality);
      [[maybe_unused]] const std::byte value = *static_cast<const volatile std::byte*>(line);
    }
  }
  return length * num_streams;
}

// CPUs differ in how many streams keep their memory busy, and in the cache to prefetch to.
double read_rate(std::size_t size_bytes, ThreadPool& pool) {
  const int num_chunks = std::max(1, static_cast<int>(size_bytes / kChunkBytes));
  const Buffer memory(product(num_chunks + 1, kChunkBytes), Buffer::Pages::kHuge);
  const auto chunk = [&](int index) { return memory.data() + index % num_chunks * kChunkBytes; };
  pool.run(num_chunks,
           [&](int index, int /*thread*/) { std::memset(chunk(index), 1, kChunkBytes); });

  // Trials cycle through the chunks, so each reads the least recently used, which are not cached.
  const int num_tasks = std::min(num_chunks, 2 * kTasksPerThread * pool.num_threads());
  int first = 0;
  double best = 0;
  for (int trial = 0; trial < 4; ++trial) {
    for (const auto read : {read_chunk<3>, read_chunk<2>}) {
      for (const int num_streams : {1, 2, 4, 8, 16}) {
        std::atomic<std::size_t> total = 0;
        const auto task = [&](int index, int /*thread*/) {
          total += read(chunk(first + index), num_streams);
        };
        const double seconds = seconds_of([&] { pool.run(num_tasks, task); });
        best = std::max(best, static_cast<double>(total) / seconds);
        first += num_tasks;
      }
    }
  }
  return best;
}

MachineLimits measure_cpu_limits(const EngineOptions& options) {
  const cpu::KernelTable& kernels =
      cpu::choose_kernels(options.instruction_set, options.bf16_rounding);
  const ProcessLimits process = probe_process_limits();
  ThreadPool pool(num_threads_of(options, process));
  return {
      .instruction_set = kernels.name,
      .num_threads = pool.num_threads(),
      .read_bytes = read_rate(std::min(kProbedBytes, process.memory_available_bytes / 2), pool),
      .int4 = peak_rate(kernels, cpu::Multiplier::kNarrow, pool),
      .int8 = peak_rate(kernels, cpu::Multiplier::kWide, pool),
      .float32 = peak_rate(kernels, cpu::Multiplier::kFloat, pool),
  };
}

MachineLimits measure_device_limits(const EngineOptions& options) {
  const ChosenDevice device = open_device(options);
  if (!device.gpu) return measure_cpu_limits(options);
  MachineLimits limits{.instruction_set = std::string(device.backend->name()),
                       .gpu_name = device.gpu->gpu.name};
  measure_gpu_limits(*device.backend, device.gpu->budget_bytes, limits);
  return limits;
}

}  // namespace

MachineLimits measure_limits(const EngineOptions& options) {
  check_options(options);
  MachineLimits limits;
  start_on_best_device(
      options, [&](const EngineOptions& settled) { limits = measure_device_limits(settled); });
  return limits;
}

}  // namespace graft
