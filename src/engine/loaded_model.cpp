#include "engine/loaded_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/reference/reference_backend.h"
#include "checkpoint/safetensors.h"
#include "engine/options.h"
#include "vision/vision.h"

namespace graft {
namespace {

namespace fs = std::filesystem;

Config read_model_config(const fs::path& folder) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) {
    throw CheckpointError(fmt::format(
        "{}: there is no such folder. Give the folder that holds config.json.", folder.string()));
  }
  if (auto config = Config::read_if_present(folder / "config.json")) return *config;
  const bool is_adapter = fs::exists(folder / "adapter_config.json", error);
  throw CheckpointError(fmt::format(
      "{}: there is no config.json. {}", folder.string(),
      is_adapter ? "This is an adapter: serve its base model, and add it with --lora-modules."
                 : "Give the folder of a Hugging Face model."));
}

std::vector<TokenId> read_eos_token_ids(const fs::path& folder, const Config& config) {
  std::vector<TokenId> ids;
  for (const auto& file : {std::optional(config), std::optional(decoder_config_of(config)),
                           Config::read_if_present(folder / "generation_config.json")}) {
    if (!file) continue;
    for (const int id : file->find<std::vector<int>>("eos_token_id").value_or(std::vector<int>())) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

std::unique_ptr<Backend> choose_backend(const EngineOptions& options, const WeightReader& reader,
                                        ThreadPool& pool, const LoadSettings& settings) {
  const cpu::KernelTable* kernels = settings.kernels;
  auto backend =
      wants_reference_backend(options)
          ? make_reference_backend(pool)
          : make_cpu_backend(
                pool, kernels != nullptr ? *kernels : cpu::choose_kernels(options.instruction_set),
                options.int8_rounding && reader.is_quantized());
  return settings.wrap_backend ? settings.wrap_backend(std::move(backend)) : std::move(backend);
}

}  // namespace

LoadedModel::LoadedModel(const EngineOptions& options, ThreadPool& pool, std::size_t budget_bytes,
                         const LoadSettings& settings)
    : config_(read_model_config(options.model).patched(options.hf_overrides, "--hf-overrides")),
      eos_token_ids_(read_eos_token_ids(options.model, config_)),
      make_model_(find_family(config_)),
      ledger_(options.model.string(), map_model_tensors(options.model), !settings.headers_only),
      reader_(options.model, config_, options.quantization, ledger_),
      backend_(choose_backend(options, reader_, pool, settings)),
      modules_(ledger_, reader_, *backend_, settings.identity),
      cache_plan_(kv_type_of(options)),
      model_(make_model_({config_, modules_, cache_plan_, options.model,
                          options.language_model_only, options.mm_processor_kwargs})) {
  if (settings.headers_only) return;
  modules_.load_matrices(pool, budget_bytes);
  ledger_.require_balanced("Check that config.json belongs to these weights.");
}

void LoadedModel::describe(EngineInfo& info) const {
  info.model_type = config_.require<std::string>("model_type");
  info.vocab_size = model_->vocab_size();
  info.eos_token_ids = eos_token_ids_;
  for (const Config& config : {config_, decoder_config_of(config_)}) {
    const auto ids = config.find<std::vector<int>>("pad_token_id");
    if (ids && ids->size() == 1) info.pad_token_id = ids->front();
  }
  if (const Vision* vision = model_->vision()) info.image_tokens = vision->tokens();
  info.may_be_rescaled = reader_.may_be_rescaled();
  info.is_awq = reader_.is_awq();
  info.fingerprint = modules_.fingerprint();
  info.instruction_set = backend_->name();
  info.weight_bytes = modules_.size_bytes();
  std::ranges::copy(modules_.describe_formats(), std::back_inserter(info.notes));
  std::ranges::copy(ledger_.describe_skipped(), std::back_inserter(info.notes));
  if (const auto assumed = config_.assumed_values(); !assumed.empty()) {
    info.notes.push_back(fmt::format("Assumed for config.json: {}.", fmt::join(assumed, ", ")));
  }
}

}  // namespace graft
