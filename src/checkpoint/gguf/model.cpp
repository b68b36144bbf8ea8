#include "checkpoint/gguf/model.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/config_builder.h"
#include "checkpoint/gguf/end_tokens.h"
#include "checkpoint/gguf/parts.h"
#include "checkpoint/gguf/projector/projector.h"

namespace graft {
namespace gguf {
namespace {

void require_model(const GgufFile& file) {
  const Config general = file.settings("general");
  const std::string type = general.find<std::string>("type").value_or("model");
  std::string problem;
  if (type == "adapter") {
    problem = "This is an adapter: serve its base model, and add it with --lora-modules.";
  } else if (type == "mmproj" || general.find<std::string>("architecture") == "clip") {
    problem = "This is a projector: serve its language model, and add it with --mmproj.";
  } else if (type != "model") {
    problem = fmt::format("Its 'general.type' is '{}'. Give a model's file.", printable(type));
  }
  if (!problem.empty()) {
    throw CheckpointError(Fault::kUnsupported, file.name(),
                          fmt::format("{}: there is no language model. {}", file.name(), problem));
  }
  // Such a file's weights are for inputs that have been rotated.
  const Config rotation = file.settings("prism");
  for (const std::string& key : rotation.keys()) {
    rotation.fail(key, "asks for a transform that graft does not compute. Use another file.",
                  Fault::kUnsupported);
  }
}

Config make_config(const GgufFile& file, const Architecture& architecture,
                   const std::vector<StoredTensor>& tensors, bool has_values) {
  ConfigBuilder builder(file.settings(architecture.name), tensors, has_values);
  architecture.read_config(builder);
  const Config tokenizer = file.settings("tokenizer");
  for (const auto& [key, name] : {std::pair("ggml.bos_token_id", "bos_token_id"),
                                  std::pair("ggml.padding_token_id", "pad_token_id")}) {
    // Some files write 2^32 - 1 for none.
    const double id = tokenizer.find<double>(key).value_or(-1);
    if (id >= 0 && id < kMaxWidth) builder.config[name] = static_cast<int>(id);
  }
  const bool pools = builder.find<int>("pooling_type").value_or(0) != 0;
  Json config = builder.finish();
  // A class whose name ends so has no head, and embeds.
  if (pools && !config.contains("architectures")) config["architectures"] = {"AutoModel"};
  return Config::parse(config.dump(), file.name());
}

// The format is the file's, whatever a given config says of the original's.
Config with_format(const Config& config, const std::vector<StoredTensor>& tensors) {
  const bool has_blocks =
      std::ranges::any_of(tensors, [](const StoredTensor& each) { return each.blocks != nullptr; });
  Json json = config.json();
  json["quantization_config"] = {{"quant_method", "gguf"}, {"has_blocks", has_blocks}};
  return Config::parse(json.dump(), config.file_name());
}

// As --pooler-config would say it. Unset for a model that does not pool.
std::optional<Config> read_pooling_type(const Config& metadata) {
  constexpr std::array kNames = {"MEAN", "CLS", "LAST"};  // from 1
  const int type = metadata.find<int>("pooling_type").value_or(0);
  if (type == 0) return std::nullopt;
  if (type < 0 || type > std::ssize(kNames)) {
    metadata.fail("pooling_type",
                  fmt::format("is {}, but graft pools only by mean (1), the first token (2) or the "
                              "last (3). Serve the original checkpoint.",
                              type),
                  Fault::kUnsupported);
  }
  return Config::parse(Json({{"pooling_type", kNames[type - 1]}}).dump(), metadata.file_name());
}

std::optional<int> first_draft_layer(const Config& metadata) {
  const int num_drafts = metadata.find<int>("nextn_predict_layers").value_or(0);
  if (num_drafts <= 0) return std::nullopt;
  return read_size(metadata, "block_count", {}, kMaxCount) - num_drafts;
}

}  // namespace
}  // namespace gguf

Checkpoint open_gguf(const std::filesystem::path& file, const CheckpointSource& source,
                     const std::optional<Config>& given) {
  const std::vector<GgufFile> parts = open_gguf_parts(file);
  const GgufFile& first = parts.front();
  gguf::require_model(first);
  const gguf::Architecture& architecture = gguf::find_architecture(first.settings("general"));
  std::vector<StoredTensor> stored = tensors_of(parts);
  const Config own =
      given ? *given : gguf::make_config(first, architecture, stored, source.has_values);
  Remarks remarks;
  std::optional<gguf::Projector> projector = gguf::find_projector(source, first, own, remarks);
  const Config config = gguf::with_format(projector ? projector->config : own, stored);

  SideConfigs side_configs;
  if (given) side_configs.folder = std::filesystem::absolute(given->file_name()).parent_path();
  const Json generation = {{"eos_token_id", gguf::end_tokens(first)}};
  side_configs.made.emplace("generation_config.json",
                            Config::parse(generation.dump(), first.name()));
  if (auto pooling = gguf::read_pooling_type(first.settings(architecture.name))) {
    side_configs.made.emplace(kMadePoolerConfig, *std::move(pooling));
  }

  gguf::Layout layout = architecture.layout(config);
  gguf::RestoredTensors restored = gguf::restore_tensors(
      layout, std::move(stored), gguf::first_draft_layer(first.settings(architecture.name)));
  if (projector) {
    side_configs.made.emplace("preprocessor_config.json", projector->processor);
    std::ranges::move(projector->tensors.tensors, std::back_inserter(restored.tensors));
    restored.skip_reasons.merge(projector->tensors.skip_reasons);
  }
  auto map_tensors = [name = first.name(), has_values = source.has_values,
                      layout = std::move(layout), restored = std::move(restored)] {
    auto ledger = std::make_unique<Ledger>(
        name, restored.tensors, has_values,
        [layout](std::string_view tensor) { return layout.stored_name(tensor); });
    for (const auto& [tensor, reason] : restored.skip_reasons) ledger->skip(tensor, reason);
    return ledger;
  };
  return {config, std::move(side_configs), std::move(map_tensors), std::move(remarks)};
}

}  // namespace graft
