#include <cstdint>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/projector/tower_builder.h"
#include "checkpoint/ledger.h"
#include "graft/errors.h"
#include "quant/canonical.h"

namespace graft {
namespace {

void read_every_value(const StoredTensor& stored) {
  (void)stored.to_floats();
  const StoredTensor tensor = restored(stored);
  if (tensor.shape.size() != 2) return;
  // Trusts the shape, where to_floats() trusts the byte count.
  const CanonicalWeight weight =
      tensor.blocks == nullptr
          ? dense_weight(tensor)
          : block_weight(tensor, tensor.arrangement ? tensor.arrangement->column_order : Order());
  std::vector<float> row(weight.cols);
  dequantize_row(weight, weight.rows - 1, row);
}

void read_model(const GgufFile& file) {
  for (const auto& [key, value] : file.metadata()) {
    (void)value.texts();
    (void)value.numbers();
  }
  const gguf::Architecture& architecture = gguf::find_architecture(file.settings("general"));
  const std::vector<StoredTensor> stored = file.tensors();
  gguf::ConfigBuilder builder(file.settings(architecture.name), stored, true);
  architecture.read_config(builder);
  const gguf::Layout layout = architecture.layout(Config::parse(builder.finish().dump(), "fuzz"));
  const Ledger ledger("fuzz", gguf::restore_tensors(layout, stored).tensors);
  for (const StoredTensor* tensor : ledger.with_prefix("")) {
    (void)layout.stored_name(tensor->name);
    read_every_value(*tensor);
  }
}

void read_projector(const GgufFile& file) {
  const Config model = Config::parse("{}", "fuzz");
  gguf::TowerBuilder tower(file, model);
  gguf::find_tower_type(file).read(tower);
  for (const StoredTensor& tensor : tower.finish().tensors) read_every_value(tensor);
}

}  // namespace
}  // namespace graft

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace graft;
  const auto bytes = std::as_bytes(std::span(data, size));
  try {
    const GgufFile file(FileBytes::adopt("fuzz", {bytes.begin(), bytes.end()}));
    (file.metadata().contains("clip.vision.patch_size") ? read_projector : read_model)(file);
  } catch (const CheckpointError&) {
  }
  return 0;
}
