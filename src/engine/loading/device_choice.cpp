#include "engine/loading/device_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "base/text.h"
#include "engine/loading/memory_plan.h"
#include "engine/options.h"

namespace graft {
namespace {

constexpr std::string_view kRefusalSubject = "device";

std::string value_of_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

std::optional<int> parse_small_number(std::string_view text) {
  std::uint16_t number = 0;
  const char* const last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, number);
  return error == std::errc() && end == last ? std::optional<int>(number) : std::nullopt;
}

// "cpu", "cuda", or empty if nothing is forced.
std::string forced_device() {
  const std::string value = value_of_variable("GRAFT_DEVICE");
  std::string name = to_lower(value);
  if (name.empty() || name == "cpu" || name == "cuda") return name;
  throw OptionError(
      fmt::format("GRAFT_DEVICE is '{}'. Set it to cuda or cpu, or unset it.", printable(value)));
}

// The N of "cuda:N", which is 0 for "cuda". Unset for any other name.
std::optional<int> gpu_index_in(std::string_view device) {
  constexpr std::string_view kPrefix = "cuda:";
  if (device == "cuda") return 0;
  if (!device.starts_with(kPrefix)) return std::nullopt;
  return parse_small_number(device.substr(kPrefix.size()));
}

// The device to try first. If that is the CPU, `log` gets the reason.
std::string first_device(const EngineOptions& options, const std::string& forced, DeviceLog& log) {
  std::string name = options.device.empty() ? "auto" : to_lower(options.device);
  const auto take_cpu = [&](std::string_view reason) {
    log.notes.push_back(fmt::format("Running on the CPU, because {}.", reason));
    return "cpu";
  };
  if (forced == "cpu") return take_cpu("GRAFT_DEVICE is cpu");
  if (gpu_index_in(name)) return name;
  if (forced == "cuda") return "cuda";
  if (name == "cpu") return take_cpu("--device is cpu");
  if (name != "auto") {
    log.warnings.push_back(
        fmt::format("Running on the CPU, because graft has no backend for --device '{}'. Use auto, "
                    "cuda or cpu.",
                    printable(options.device)));
    return "cpu";
  }
  if (!options.instruction_set.empty() || !value_of_variable("GRAFT_ISA").empty()) {
    return take_cpu("an instruction set is named");
  }
  return name;
}

std::chrono::seconds self_test_time_limit() {
  const std::string value = value_of_variable("GRAFT_SELF_TEST_SECONDS");
  if (value.empty()) return cuda::OpenOptions().time_limit;
  if (const auto seconds = parse_small_number(value); seconds > 0) {
    return std::chrono::seconds(*seconds);
  }
  throw OptionError(fmt::format(
      "GRAFT_SELF_TEST_SECONDS is '{}'. Set it to a whole number from 1 to 65535, or unset it.",
      printable(value)));
}

std::string describe_gpu_in_use(const GpuInUse& in_use, const Backend& backend, bool uses_graphs) {
  const cuda::Gpu& gpu = in_use.gpu;
  return fmt::format(
      "Running on GPU {} of {}, {} (compute capability {}.{}, driver for CUDA {}.{}), with the {} "
      "kernels and {} CUDA graphs.",
      gpu.index, in_use.num_gpus, gpu.name, gpu.architecture / 10, gpu.architecture % 10,
      gpu.driver_version / 1000, gpu.driver_version % 1000 / 10, backend.name(),
      uses_graphs ? "with" : "without");
}

void start_with_gpu_refusals(const EngineOptions& options, const Start& start) try {
  start(options);
} catch (...) {
  rethrow_with_gpu_refusals();
}

ChosenDevice open_gpu_for(const EngineOptions& options, int local_rank, int num_local_ranks) {
  const int first_index = gpu_index_in(options.device).value_or(0);
  cuda::Opened opened = cuda::open_gpu({.index = first_index + local_rank,
                                        .is_float32 = wants_reference_backend(options),
                                        .uses_graphs = !options.enforce_eager,
                                        .time_limit = self_test_time_limit()});
  if (first_index >= opened.num_gpus) {
    throw gpu_refusal(
        fmt::format("--device is {}, but the last GPU is cuda:{}. Check CUDA_VISIBLE_DEVICES.",
                    options.device, opened.num_gpus - 1));
  }
  // Ranks are assigned to GPUs round-robin.
  const int num_sharers = ceil_div(num_local_ranks - local_rank % opened.num_gpus, opened.num_gpus);
  const DeviceMemory memory = opened.backend->memory().value_or(DeviceMemory{});
  GpuInUse gpu{opened.gpu, opened.num_gpus, memory,
               gpu_budget_bytes(options, memory, std::max(num_sharers, 1))};
  DeviceLog log{{describe_gpu_in_use(gpu, *opened.backend, !options.enforce_eager)},
                std::move(opened.warnings)};
  return {std::move(opened.backend), std::move(gpu), std::move(log)};
}

}  // namespace

void DeviceLog::add_to(EngineInfo& info) const {
  info.notes.insert(info.notes.begin(), notes.begin(), notes.end());
  info.warnings.insert(info.warnings.begin(), warnings.begin(), warnings.end());
}

DeviceLog start_on_best_device(const EngineOptions& options, const Start& start) {
  const std::string forced = forced_device();
  DeviceLog log;
  EngineOptions settled = options;
  settled.device = first_device(options, forced, log);
  std::string refusal;
  try {
    start_with_gpu_refusals(settled, start);
    return log;
  } catch (const OptionError& error) {
    if (!is_gpu_refusal(error)) throw;
    refusal = error.what();
  }
  if (!forced.empty()) {
    throw OptionError("GRAFT_DEVICE is cuda, but the GPU cannot be used. " + refusal);
  }
  settled.device = "cpu";
  try {
    start(settled);
  } catch (const OptionError& error) {
    throw OptionError(
        fmt::format("The GPU cannot be used. {} Nor can the CPU. {}", refusal, error.what()));
  }
  log.warnings.push_back("Running on the CPU, because the GPU cannot be used. " + refusal);
  return log;
}

OptionError gpu_refusal(const std::string& reason) {
  return {Fault::kOther, std::string(kRefusalSubject), reason};
}

bool is_gpu_refusal(const OptionError& error) { return error.subject() == kRefusalSubject; }

void rethrow_with_gpu_refusals() {
  try {
    throw;
  } catch (const cuda::DeviceError& error) {
    throw gpu_refusal(error.what());
  } catch (const cuda::OutOfDeviceMemory& error) {
    throw gpu_refusal(fmt::format(
        "The GPU ran out of memory: {}. Stop other programs on it, lower --max-num-batched-tokens "
        "or --gpu-memory-utilization, or use a more strongly quantized model.",
        error.what()));
  }
}

void rethrow_as_gpu_refusal() {
  try {
    rethrow_with_gpu_refusals();
  } catch (const Error&) {
    throw;
  } catch (const std::bad_alloc&) {
    throw gpu_refusal("The host has too little memory to pin for the GPU. Give the process more.");
  } catch (const std::exception& error) {
    throw gpu_refusal(fmt::format("The CUDA backend failed: {}", error.what()));
  }
}

ChosenDevice open_device(const EngineOptions& options, int local_rank, int num_local_ranks) {
  if (options.device == "cpu") return {};
  try {
    return open_gpu_for(options, local_rank, num_local_ranks);
  } catch (const cuda::NoDevice& error) {
    if (options.device != "auto") throw gpu_refusal(error.what());
    return {.log = {.notes = {std::string("Running on the CPU. ") + error.what()}}};
  } catch (...) {
    rethrow_as_gpu_refusal();
  }
}

}  // namespace graft
