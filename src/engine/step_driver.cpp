#include "engine/step_driver.h"

#include <fmt/format.h>

#include <string_view>

#include "lora/lora_adapter.h"

namespace graft {

std::tuple<bool, const LoraAdapter*, Task, bool> row_order_of(const Sequence& sequence) {
  const LoraAdapter* adapter = sequence.adapter.get();
  return {adapter != nullptr && adapter->replaces_matrices(), adapter, sequence.task(),
          sequence.is_constrained};
}

std::string out_of_memory_message(const std::bad_alloc& error, bool is_on_gpu) {
  const std::string_view cause = error.what();
  const bool has_figures = cause.find_first_of("0123456789") != std::string_view::npos;
  return fmt::format(
      "The engine ran out of memory{}. Lower {}--max-num-batched-tokens, --kv-cache-memory-bytes "
      "or the size of the images.",
      has_figures ? fmt::format(": {}", cause) : "", is_on_gpu ? "--gpu-memory-utilization, " : "");
}

}  // namespace graft
