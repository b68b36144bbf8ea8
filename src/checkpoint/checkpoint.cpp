#include "checkpoint/checkpoint.h"

#include <fmt/format.h>

#include <optional>

#include "checkpoint/gguf/model.h"
#include "checkpoint/gguf/parts.h"
#include "checkpoint/mistral_params.h"
#include "checkpoint/mistral_tensors.h"
#include "checkpoint/model_folder.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const CheckpointSource& source, SideConfigs& side_configs) {
  const fs::path& folder = source.model;
  std::error_code error;
  if (source.wants_mistral_config || !fs::exists(folder / "config.json", error)) {
    const auto params = Config::read_if_present(folder / "params.json");
    if (params) return config_of_mistral_params(*params, side_configs);
  }
  if (auto config = Config::read_if_present(folder / "config.json")) return *config;
  const bool is_adapter = fs::exists(folder / "adapter_config.json", error);
  throw CheckpointError(fmt::format(
      "{}: there is no config.json. {}", folder.string(),
      is_adapter ? "This is an adapter: serve its base model, and add it with --lora-modules."
                 : "Give the folder of a Hugging Face model."));
}

std::optional<Config> read_given_config(const fs::path& path) {
  if (path.empty()) return std::nullopt;
  std::error_code error;
  return Config::read(fs::is_directory(path, error) ? path / "config.json" : path);
}

std::unique_ptr<Ledger> map_folder(const CheckpointSource& source, const Config& config) {
  std::vector<StoredTensor> tensors = map_model_tensors(source.model, source.wants_mistral_weights);
  if (has_mistral_names(tensors)) {
    return ledger_of_mistral(source.model.string(), std::move(tensors), config, source.has_values);
  }
  return std::make_unique<Ledger>(source.model.string(), std::move(tensors), source.has_values);
}

}  // namespace

Checkpoint open_checkpoint(const CheckpointSource& source) {
  const std::optional<Config> given = read_given_config(source.hf_config_path);
  if (const auto file = find_gguf_model(source.model)) return open_gguf(*file, source, given);
  const fs::path& folder = source.model;
  if (std::error_code error; !fs::is_directory(folder, error)) {
    throw CheckpointError(fmt::format(
        "{}: there is no such folder. Give the folder that holds config.json, or a GGUF file.",
        folder.string()));
  }
  if (!source.mmproj.empty()) {
    throw OptionError(fmt::format(
        "--mmproj names the projector of a GGUF model, but {} holds none. Leave it out.",
        folder.string()));
  }
  SideConfigs side_configs{folder};
  const Config config = given ? *given : read_model_config(source, side_configs);
  return {config, std::move(side_configs), [source, config] { return map_folder(source, config); }};
}

}  // namespace graft
