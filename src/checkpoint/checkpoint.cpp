#include "checkpoint/checkpoint.h"

#include <fmt/format.h>

#include <optional>

#include "checkpoint/gguf/model.h"
#include "checkpoint/gguf/parts.h"
#include "checkpoint/model_folder.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const fs::path& folder) {
  if (auto config = Config::read_if_present(folder / "config.json")) return *config;
  std::error_code error;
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
  return {given ? *given : read_model_config(folder), {folder}, [source] {
            return std::make_unique<Ledger>(source.model.string(), map_model_tensors(source.model),
                                            source.has_values);
          }};
}

}  // namespace graft
