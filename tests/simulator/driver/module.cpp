#include "driver/module.h"

#include <cstring>

#include "driver/statistics.h"
#include "machine/global_memory.h"
#include "ptx/fatbin.h"
#include "ptx/translator.h"
#include "settings.h"

namespace graft::sim {
namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;

// The buffer of arguments in cuLaunchKernel's `extra`.
std::span<const uint8_t> find_buffer(void** extra) {
  const void* buffer = nullptr;
  const size_t* size_bytes = nullptr;
  for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) {
      buffer = extra[1];
    } else {
      require(*extra == CU_LAUNCH_PARAM_BUFFER_SIZE, "unknown key in `extra`");
      size_bytes = static_cast<const size_t*>(extra[1]);
    }
  }
  require(buffer != nullptr && size_bytes != nullptr, "`extra` needs a buffer and its size");
  return {static_cast<const uint8_t*>(buffer), *size_bytes};
}

std::vector<uint8_t> copy_arguments(const Program& program, void** arguments, void** extra) {
  require(arguments == nullptr || extra == nullptr, "the arguments are given in both forms");
  if (extra != nullptr) {
    const auto buffer = find_buffer(extra);
    require(buffer.size() == program.parameter_bytes, "kernel ", program.name, " takes ",
            program.parameter_bytes, " bytes of arguments, but the buffer has ", buffer.size());
    return {buffer.begin(), buffer.end()};
  }
  require(arguments != nullptr || program.parameters.empty(), "kernel ", program.name,
          " needs arguments");
  std::vector<uint8_t> bytes(program.parameter_bytes);
  for (const auto& [offset, size_bytes] : program.parameters) {
    std::memcpy(&bytes[offset], *arguments++, size_bytes);
  }
  return bytes;
}

}  // namespace

Module::Module(const void* image, int device)
    : ptx_(select_ptx(image)), outline_(parse_outline(ptx_)), device_(device) {}

Module::~Module() {
  for (const auto& [name, address] : variables_) free_global(address);
}

int Module::target() const { return target_of(ptx_); }

bool Module::has_kernel(std::string_view name) const {
  const auto found = outline_.functions.find(name);
  return found != outline_.functions.end() && found->second.is_kernel;
}

std::unique_ptr<Program> Module::translate_kernel(std::string_view name) {
  const std::lock_guard lock(mutex_);
  return translate(outline_, name, [&](const Declaration& each) { return place_variable(each); });
}

uint64_t Module::place_variable(const Declaration& variable) {
  if (const auto known = variables_.find(variable.name); known != variables_.end()) {
    return known->second;
  }
  const size_t size_bytes = variable.size_bytes();
  if (size_bytes == 0 || variable.initial_values.size() > variable.count) {
    reject("unknown form of the variable ", variable.name);
  }
  const uint64_t address = variables_[variable.name] = allocate_global(size_bytes, device_);
  auto* bytes =
      static_cast<uint8_t*>(std::memset(global_bytes(address, size_bytes, device_), 0, size_bytes));
  for (const Operand& value : variable.initial_values) {
    const uint64_t bits = literal_bits(value, variable.type);
    std::memcpy(bytes, &bits, variable.type.bits / 8);
    bytes += variable.type.bits / 8;
  }
  return address;
}

const Program& Kernel::program(Context& context) {
  const std::lock_guard lock(mutex_);
  if (program_) return *program_;
  try {
    program_ = module_->translate_kernel(name_);
  } catch (const Fault& fault) {
    context.fail(fault);
    context.check_health();
  }
  executor_ = std::make_unique<Executor>(*program_, context.device, context.global_races);
  return *program_;
}

void Kernel::allow_dynamic_shared(Context& context, int size_bytes) {
  const size_t limit = static_cast<size_t>(settings().card.max_shared_kib) << 10;
  require(size_bytes >= 0, "a negative size of shared memory");
  // Static shared memory is at most 48 KiB, so a small request needs no look at the kernel.
  if (size_bytes + kDefaultSharedBytes > limit) {
    const size_t total = size_bytes + program(context).dynamic_shared_offset;
    require(total <= limit, "kernel ", name_, " asks for ", total,
            " bytes of shared memory, but the card has ", limit);
  }
  max_dynamic_shared_bytes_ = size_bytes;
}

Launch Kernel::prepare(Context& context, const Dim3& grid_size, const Dim3& block_size,
                       unsigned dynamic_shared_bytes, void** arguments, void** extra) {
  const Program& code = program(context);
  constexpr Dim3 kMaxGrid = {0x7FFFFFFF, 65535, 65535};
  constexpr Dim3 kMaxBlock = {1024, 1024, 64};
  for (int axis = 0; axis < 3; ++axis) {
    require(grid_size[axis] - 1 < kMaxGrid[axis] && block_size[axis] - 1 < kMaxBlock[axis],
            "kernel ", name_, " cannot have ", grid_size[axis], " blocks of ", block_size[axis],
            " threads along ", "xyz"[axis]);
  }
  const unsigned num_threads = block_size[0] * block_size[1] * block_size[2];
  require(num_threads <= code.max_threads, "kernel ", name_, " allows ", code.max_threads,
          " threads in a block, not ", num_threads);
  const int64_t allowed =
      max_dynamic_shared_bytes_ >= 0
          ? max_dynamic_shared_bytes_.load()
          : static_cast<int64_t>(kDefaultSharedBytes - code.dynamic_shared_offset);
  require(dynamic_shared_bytes <= allowed, "kernel ", name_, " is launched with ",
          dynamic_shared_bytes, " bytes of dynamic shared memory, but may have ", allowed,
          ". Raise CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES.");
  return {grid_size, block_size, dynamic_shared_bytes, copy_arguments(code, arguments, extra)};
}

void Kernel::run(Context& context, Stream& stream, const Launch& launch) {
  const std::lock_guard lock(context.kernel_mutex);
  const uint64_t number = ++context.num_kernels_run;
  if (number == settings().hanging_launch) return stream.hang();
  if (number == settings().failing_launch) {
    throw Fault(CUDA_ERROR_ILLEGAL_ADDRESS,
                concat("kernel ", name_, ": the fault that GRAFT_SIM_FAIL_LAUNCH asks for"));
  }
  if (!is_profiling()) return executor_->run(launch, nullptr, context.random);
  std::vector<Counts> counts(program_->code.size());
  executor_->run(launch, counts.data(), context.random);
  record_profile(*program_, counts);
}

}  // namespace graft::sim
