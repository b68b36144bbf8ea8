#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "driver/context.h"
#include "machine/executor.h"
#include "ptx/parser.h"

namespace graft::sim {

class Module {
 public:
  Module(const void* image, int device);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  ~Module();

  // The PTX's architecture, such as 90.
  int target() const;
  bool has_kernel(std::string_view name) const;
  std::unique_ptr<Program> translate_kernel(std::string_view name);

 private:
  uint64_t place_variable(const Declaration& variable);

  const std::string ptx_;
  const Outline outline_;
  const int device_;
  std::mutex mutex_;
  std::map<std::string_view, uint64_t> variables_;  // Those in use so far, with their addresses.
};

// What a CUfunction stands for. It is translated when it is first needed.
class Kernel {
 public:
  Kernel(std::shared_ptr<Module> module, std::string name)
      : module_(std::move(module)), name_(std::move(name)) {}

  const Module* module() const { return module_.get(); }
  const std::string& name() const { return name_; }

  // PTX that is rejected becomes the context's sticky error.
  const Program& program(Context& context);

  void allow_dynamic_shared(Context& context, int size_bytes);

  // Checks a launch against the card's limits, and copies its arguments from `arguments` or
  // `extra`, as cuLaunchKernel takes them.
  Launch prepare(Context& context, const Dim3& grid_size, const Dim3& block_size,
                 unsigned dynamic_shared_bytes, void** arguments, void** extra);

  // Runs a launch now, as an operation of `stream`.
  void run(Context& context, Stream& stream, const Launch& launch);

 private:
  const std::shared_ptr<Module> module_;
  const std::string name_;
  std::mutex mutex_;
  std::unique_ptr<Program> program_;
  std::unique_ptr<Executor> executor_;
  std::atomic<int> max_dynamic_shared_bytes_ = -1;  // -1 means 48 KiB less static shared memory.
};

}  // namespace graft::sim
