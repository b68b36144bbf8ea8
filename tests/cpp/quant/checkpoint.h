#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/model_folder.h"
#include "quant/weight_reader.h"
#include "support/files.h"

namespace graft::test {

// A folder's tensors with a reader over them.
struct Checkpoint {
  explicit Checkpoint(const std::filesystem::path& folder, const std::string& flag = "")
      : Checkpoint(folder, Config::read(folder / "config.json"), map_model_tensors(folder), flag) {}

  // A checkpoint in memory, with `quantization` as its config.json's quantization_config.
  Checkpoint(const std::string& quantization, std::vector<StoredTensor> tensors,
             const std::string& flag = "")
      : Checkpoint(fixture("quantized"),
                   Config::parse("{\"quantization_config\": " + quantization + "}", "config.json"),
                   std::move(tensors), flag) {}

  Checkpoint(const std::filesystem::path& folder, const Config& config,
             std::vector<StoredTensor> tensors, const std::string& flag, bool has_values = true)
      : ledger(folder.string(), std::move(tensors), has_values),
        reader({folder}, config, flag, ledger) {}

  // A linear layer's weights, row-major.
  [[nodiscard]] std::vector<float> values(const std::string& module, int rows, int cols) const {
    return values({module, ModuleSpec::Role::kLinear, rows, cols});
  }

  [[nodiscard]] std::vector<float> values(const ModuleSpec& module) const {
    const CanonicalWeight weight = reader.read(module).weight;
    std::vector<float> all(product(module.rows, module.cols));
    for (int n = 0; n < module.rows; ++n)
      dequantize_row(weight, n, std::span(all).subspan(product(n, module.cols)));
    return all;
  }

  Ledger ledger;
  WeightReader reader;
};

}  // namespace graft::test
