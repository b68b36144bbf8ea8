#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/ledger.h"
#include "checkpoint/side_configs.h"
#include "quant/canonical.h"

namespace graft {

// How a tensor that holds an expert's gate and up together orders their outputs.
enum class GateUp : std::uint8_t {
  kHalves,       // all of the gate's, then all of up's
  kInterleaved,  // the gate's are the even ones
  kNoGate,       // the experts have only up_proj and down_proj
};

// A module with a weight matrix, as the model's config describes it.
struct ModuleSpec {
  enum class Role { kLinear, kEmbedding, kHead };

  std::string name;  // in the checkpoint, such as "model.layers.0.mlp.up_proj"
  Role role = Role::kLinear;
  int rows = 0;
  int cols = 0;
  // Whether `name` is that of the tensor itself, with no ".weight".
  bool is_bare = false;
  // If positive, `name` is "<experts>.<index>.{gate,up,down}_proj", however the experts are stored.
  int num_experts = 0;
  GateUp gate_up = GateUp::kHalves;
  // Whether a plain weight is stored [inputs, outputs]. For experts, only a fused one is.
  bool is_transposed = false;
  // Whether the module is exempt from quantization at load.
  bool stays_dense = false;
};

struct ReadWeight {
  CanonicalWeight weight;
  std::string format;  // for the log, such as "AWQ 4-bit, groups of 128" or "BF16"
};

// What an 8-bit KV cache divides keys and values by: one scale, or one for each KV head.
struct KvScales {
  std::vector<float> key;
  std::vector<float> value;
};

// Turns a checkpoint's modules into canonical weights, whichever tool wrote them.
class WeightReader {
 public:
  // Finds the format in `config` or in `side_configs`. `quantization` is the user's flag,
  // or empty. Throws CheckpointError, or OptionError if the flag is unknown or contradicts the
  // checkpoint. `ledger` must outlive the reader.
  WeightReader(const SideConfigs& side_configs, const Config& config,
               const std::string& quantization, Ledger& ledger);
  ~WeightReader();

  // The model's config.json.
  [[nodiscard]] const Config& config() const { return config_; }

  // Whether linear layers are quantized, in the files or at load.
  [[nodiscard]] bool is_quantized() const;
  // Whether the tool that wrote the checkpoint can rescale channels, and whether it is AWQ, which
  // always does.
  [[nodiscard]] bool may_be_rescaled() const;
  [[nodiscard]] bool is_awq() const;

  // Takes or skips every tensor of the module except its bias, and checks them against the shape.
  // Only Role::kLinear is quantized at load. May be called from several threads, and again for the
  // same module, with the same result.
  [[nodiscard]] ReadWeight read(const ModuleSpec& module) const;
  // Takes the bias of an expert's projection, however the experts are stored.
  [[nodiscard]] std::vector<float> read_expert_bias(const ModuleSpec& module) const;
  // Drops the module's tensors from this process's resident memory, after a read().
  void release(const ModuleSpec& module) const;

  // The checkpoint's scales for an attention block such as "model.layers.0.self_attn", if it has
  // any. Takes or skips every tensor that holds such a scale, for queries too. Call it before
  // reading the block's projections. Without `is_cache_fp8` they are all skipped.
  [[nodiscard]] std::optional<KvScales> read_kv_scales(const std::string& attention,
                                                       int num_kv_heads,
                                                       bool is_cache_fp8 = true) const;

 private:
  class Impl;
  Config config_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace graft
