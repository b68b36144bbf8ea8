#include "checkpoint/gguf/projector/projector.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/text.h"
#include "checkpoint/gguf/projector/tower_builder.h"
#include "checkpoint/model_folder.h"

namespace graft::gguf {
namespace {

constexpr std::string_view kOwnProjector = "Give --mmproj the one that was made with the model.";

constexpr auto kTowerTypes = std::to_array<TowerType>({
    {"gemma3", read_gemma3_tower, {"gemma3"}, "<image_soft_token>", "image_token_index"},
    {"gemma4v", read_gemma4_tower, {"gemma4"}, "<|image|>", "image_token_id"},
    {"gemma4uv", read_gemma4_embedder, {"gemma4"}, "<|image|>", "image_token_id"},
    {"qwen2vl_merger", read_qwen2_tower, {"qwen2vl"}, "<|image_pad|>", "image_token_id"},
    {"qwen2.5vl_merger", read_qwen2_5_tower, {"qwen2vl"}, "<|image_pad|>", "image_token_id"},
    {"qwen3vl_merger",
     read_qwen3_tower,
     {"qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"},
     "<|image_pad|>",
     "image_token_id"},
    {"llama4", read_llama4_tower, {"llama4"}, "<|patch|>", "image_token_index"},
    {"internvl",
     read_internvl_tower,
     {"qwen2", "qwen3", "qwen3moe", "llama"},
     "<IMG_CONTEXT>",
     "image_token_id"},
    {"pixtral", read_pixtral_tower, {"mistral3", "llama"}, "[IMG]", "image_token_index"},
});

[[noreturn]] void refuse_misfit(const Config& clip, const GgufFile& model, std::string_view cause) {
  throw CheckpointError(Fault::kConfigMismatch, clip.file_name(),
                        fmt::format("{}: this projector does not fit {}, since {}. {}",
                                    clip.file_name(), model.name(), cause, kOwnProjector));
}

void require_decoder(const TowerType& type, const Config& clip, const GgufFile& model,
                     const std::string& architecture) {
  if (std::ranges::count(type.architectures, architecture) == 0) {
    refuse_misfit(
        clip, model,
        fmt::format("its type, {}, is not for the architecture {}", type.name, architecture));
  }
  const int outputs = clip.require<int>("vision.projection_dim");
  const int inputs = model.settings(architecture).require<int>("embedding_length");
  if (outputs == inputs) return;
  refuse_misfit(clip, model,
                fmt::format("its features are {} wide and the model's are {}", outputs, inputs));
}

// Qwen3-VL and Qwen3.5 have projectors of one type, and some of one width.
void require_deepstack(const TowerBuilder& tower, const GgufFile& model, const Config& decoder) {
  const auto num_taps = std::ssize(tower.vision.value("deepstack_visual_indexes", Json::array()));
  const int num_wanted = decoder.find<int>("n_deepstack_layers").value_or(0);
  if (num_taps == num_wanted) return;
  refuse_misfit(
      tower.metadata(), model,
      fmt::format("it has {} DeepStack mergers for the model's {}", num_taps, num_wanted));
}

// A file without a vocabulary leaves the id to --tokenizer.
void read_image_token(const TowerType& type, const GgufFile& model, TowerBuilder& tower) {
  const auto entry = model.metadata().find("tokenizer.ggml.tokens");
  if (entry == model.metadata().end()) return;
  const std::vector<std::string_view> tokens = entry->second.texts();
  auto found = std::ranges::find(tokens, type.token);
  // The token follows Gemma 3's SentencePiece vocabulary, where many files end.
  if (found == tokens.end() && type.read == read_gemma3_tower) {
    found = std::ranges::find(tokens, "<pad>");
    tower.config["image_token"] = "<pad>";
  }
  if (found == tokens.end()) {
    refuse_misfit(tower.metadata(), model, fmt::format("the model has no token {}", type.token));
  }
  tower.config[type.token_key] = found - tokens.begin();
}

Config with_tower(const Config& config, const TowerBuilder& tower) {
  if (config.is_object("vision_config")) return config;
  Json whole = config.json();
  if (!config.is_object("text_config")) {
    const auto type = config.require<std::string>("model_type");
    whole = {{"model_type", type.substr(0, type.rfind("_text"))},
             {"tie_word_embeddings", whole.value("tie_word_embeddings", Json())},
             {"text_config", whole}};
  }
  whole.update(tower.config);
  whole["vision_config"] = tower.vision;
  // Older converters wrote Mistral 3's decoder as Llama's.
  Json& decoder_type = whole["text_config"]["model_type"];
  if (tower.config.value("model_type", "") == "mistral3" && decoder_type == "llama") {
    decoder_type = "mistral";
  }
  return Config::parse(whole.dump(), config.file_name());
}

struct OpenProjector {
  Projector projector;
  std::vector<std::string> assumed;
};

OpenProjector open_projector(const std::filesystem::path& path, const GgufFile& model,
                             const Config& config) {
  const GgufFile file(FileBytes::map(path));
  const TowerType& type = find_tower_type(file);
  const auto architecture = model.settings("general").require<std::string>("architecture");
  require_decoder(type, file.settings("clip"), model, architecture);
  TowerBuilder tower(file, config);
  type.read(tower);
  require_deepstack(tower, model, model.settings(architecture));
  read_image_token(type, model, tower);
  return {{with_tower(config, tower), Config::parse(tower.processor.dump(), file.name()),
           tower.finish()},
          std::move(tower.assumed)};
}

std::optional<OpenProjector> find_beside(const GgufFile& model, const Config& config,
                                         Remarks& remarks) {
  const std::filesystem::path folder = std::filesystem::absolute(model.name()).parent_path();
  std::optional<OpenProjector> found;
  std::vector<std::string> fitting;
  for (const std::string& name : list_weight_files(folder)) {
    if (!name.ends_with(".gguf") || to_lower(name).find("mmproj") == std::string::npos) continue;
    try {
      found = open_projector(folder / name, model, config);
      fitting.push_back(printable(name));
    } catch (const CheckpointError& error) {
      // A folder may hold many models, each with its own projector.
      const bool is_misfit =
          error.fault() == Fault::kConfigMismatch && error.subject() == (folder / name).string();
      if (is_misfit) continue;
      (error.fault() == Fault::kUnsupported ? remarks.notes : remarks.warnings)
          .push_back(fmt::format("A projector beside the model is not used. {}", error.what()));
    }
  }
  if (fitting.size() > 1) {
    remarks.warnings.push_back(
        fmt::format("Several projectors beside the model fit it ({}), so images are refused. "
                    "Choose one with --mmproj.",
                    fmt::join(fitting, ", ")));
    return std::nullopt;
  }
  if (found) {
    remarks.notes.push_back(
        fmt::format("Images go through {}, which is beside the model.", fitting.front()));
  }
  return found;
}

}  // namespace

const TowerType& find_tower_type(const GgufFile& file) {
  const Config general = file.settings("general");
  if (general.require<std::string>("architecture") != "clip") {
    general.fail("architecture",
                 fmt::format("is not clip, so this is no projector. {}", kOwnProjector));
  }
  const Config clip = file.settings("clip");
  // A file with an audio encoder too has a type for each.
  const char* key = clip.has("vision.projector_type") ? "vision.projector_type" : "projector_type";
  const std::string name = clip.find<std::string>(key).value_or("");
  std::vector<std::string_view> known;
  for (const TowerType& type : kTowerTypes) {
    if (type.name == name) return type;
    known.push_back(type.name);
  }
  clip.fail(key,
            fmt::format("is '{}', but graft runs only the vision towers {}. Serve only text with "
                        "--language-model-only.",
                        printable(name), fmt::join(known, ", ")),
            Fault::kUnsupported);
}

std::optional<Projector> find_projector(const CheckpointSource& source, const GgufFile& model,
                                        const Config& config, Remarks& remarks) {
  if (source.language_model_only) return std::nullopt;
  std::optional<OpenProjector> open = source.mmproj.empty()
                                          ? find_beside(model, config, remarks)
                                          : open_projector(source.mmproj, model, config);
  if (!open) return std::nullopt;
  if (!open->assumed.empty()) {
    remarks.notes.push_back(fmt::format(
        "Assumed for the projector, as in its family's published models: {}. --hf-config-path, "
        "--hf-overrides and --mm-processor-kwargs take precedence.",
        fmt::join(open->assumed, ", ")));
  }
  return std::move(open->projector);
}

}  // namespace graft::gguf
