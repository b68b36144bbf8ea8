#include <cstdint>

#include "checkpoint/torch_file.h"
#include "graft/errors.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  const auto bytes = std::as_bytes(std::span(data, size));
  try {
    const auto file = FileBytes::adopt("fuzz", {bytes.begin(), bytes.end()});
    for (const StoredTensor& tensor : read_torch_file(file)) (void)tensor.to_floats();
  } catch (const CheckpointError&) {
  }
  return 0;
}
