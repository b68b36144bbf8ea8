#include "lora/rebase/scales_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "checkpoint/safetensors.h"
#include "checkpoint/safetensors_writer.h"
#include "graft/errors.h"

// A safetensors file with a vector for each fold, and the rest in its metadata.

namespace graft {
namespace {

// Increment when the layout or the fit changes, so that saved fits are redone.
constexpr const char* kVersion = "1";
// In the order of ChannelScales::Verdict.
constexpr std::array<std::string_view, 3> kVerdicts = {"rescaled", "unchanged", "other_model"};

Metadata metadata_of(const ChannelScales& scales) {
  Digest digest = Digest().with_text(scales.summary);
  for (const auto& [name, values] : scales.by_module) {
    digest = digest.with_text(name).with_bytes(std::as_bytes(std::span(values)));
  }
  return {{"graft_channel_scales", kVersion},
          {"checkpoint", scales.checkpoint},
          {"verdict", std::string(kVerdicts.at(static_cast<std::size_t>(scales.verdict)))},
          {"summary", scales.summary},
          {"checksum", fmt::format("{:016x}", digest.low)}};
}

ChannelScales read(const std::filesystem::path& path, const ModuleTable& model) {
  const auto file = FileBytes::read(path);
  ChannelScales scales{.checkpoint = model.fingerprint()};
  for (const StoredTensor& tensor : read_safetensors(file))
    scales.by_module[tensor.name] = tensor.to_floats();
  Metadata stored = read_metadata(*file);
  scales.summary = stored["summary"];
  for (std::size_t i = 0; i < kVerdicts.size(); ++i) {
    if (stored["verdict"] == kVerdicts[i]) scales.verdict = static_cast<ChannelScales::Verdict>(i);
  }
  if (stored == metadata_of(scales)) return scales;
  throw AdapterError(
      fmt::format("{}: these channel scales are damaged, of another version, or for another "
                  "checkpoint. Fit them again.",
                  file->name()));
}

}  // namespace

void ChannelScales::save(const std::filesystem::path& file) const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(by_module.size());
  for (const auto& [name, values] : by_module) {
    tensors.push_back({name, DType::kF32, {std::ssize(values)}, std::as_bytes(std::span(values))});
  }
  try {
    write_safetensors(file, std::move(tensors), metadata_of(*this));
  } catch (const CheckpointError& error) {
    throw AdapterError(error.what());
  }
}

ChannelScales load_channel_scales(const std::filesystem::path& file, const ModuleTable& model) {
  try {
    return read(file, model);
  } catch (const CheckpointError& error) {
    throw AdapterError(error.what());
  }
}

}  // namespace graft
