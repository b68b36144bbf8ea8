#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace graft {

// Part of the original model that Engine::fit_channel_scales reads.
struct OriginalPart {
  std::string module;  // such as "model.layers.0.mlp.down_proj"
  int num_rows = 0;    // the leading rows of its weight; for a norm, all
  // For an expert: whether a tensor that fuses its layer's experts is stored [inputs, outputs].
  bool fused_is_transposed = false;
};

// How a checkpoint's channels are scaled against those of the model that it was made from. AWQ and
// SmoothQuant divide a module's outputs by s and multiply the next modules' input columns by it.
struct ChannelScales {
  enum class Verdict {
    kRescaled,
    kUnchanged,   // no fold stands out from the noise of quantization
    kOtherModel,  // the weights are too different to compare
  };

  Verdict verdict = Verdict::kUnchanged;
  std::string summary;     // a sentence for a log
  std::string checkpoint;  // the checkpoint's EngineInfo::fingerprint
  // s, by the name of the module whose outputs were divided. A module whose s could not be fitted
  // has an empty list. Unless the verdict is kRescaled, the map holds only such empty lists.
  std::map<std::string, std::vector<float>> by_module;

  // Atomically writes `file`, for Engine::load_channel_scales to read. Throws AdapterError.
  void save(const std::filesystem::path& file) const;
};

}  // namespace graft
