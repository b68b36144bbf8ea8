#include "engine/loading/loaded_model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/reference/reference_backend.h"
#include "base/text.h"
#include "checkpoint/model_folder.h"
#include "engine/options.h"
#include "engine/pooling/model_plan.h"
#include "models/config_overrides.h"
#include "vision/vision.h"

namespace graft {
namespace {

std::vector<TokenId> read_eos_token_ids(const SideConfigs& side_configs, const Config& config) {
  std::vector<TokenId> ids;
  for (const auto& file : {std::optional(config), std::optional(decoder_config_of(config)),
                           side_configs.find("generation_config.json")}) {
    if (!file) continue;
    for (const int id : file->find<std::vector<int>>("eos_token_id").value_or(std::vector<int>())) {
      if (std::ranges::count(ids, id) == 0) ids.push_back(id);
    }
  }
  return ids;
}

std::unique_ptr<Backend> make_host_backend(const EngineOptions& options, const WeightReader& reader,
                                           ThreadPool& pool, const cpu::KernelTable* kernels,
                                           DeviceLog& log) {
  if (wants_reference_backend(options)) return make_reference_backend(pool);
  if (kernels == nullptr) {
    kernels = &cpu::choose_kernels(options.instruction_set, options.bf16_rounding, &log.warnings);
  }
  return make_cpu_backend(pool, *kernels, options.int8_rounding && reader.is_quantized());
}

std::unique_ptr<Backend> choose_backend(const EngineOptions& options, const WeightReader& reader,
                                        ThreadPool& pool, const LoadSettings& settings,
                                        ChosenDevice& device, Backend*& unwrapped) {
  auto backend = device.backend
                     ? std::move(device.backend)
                     : make_host_backend(options, reader, pool, settings.kernels, device.log);
  unwrapped = backend.get();
  return settings.wrap_backend ? settings.wrap_backend(std::move(backend)) : std::move(backend);
}

int find_max_length(const EngineOptions& options, const Model& model,
                    const std::optional<SentenceFiles>& files) {
  const int most = model.max_positions();
  if (!options.max_model_len)
    return files ? std::min(most, files->max_seq_length.value_or(most)) : most;
  if (model.is_bidirectional() && *options.max_model_len > most) {
    throw OptionError(
        fmt::format("--max-model-len is {}, but this model has only {} positions. Lower it.",
                    *options.max_model_len, most));
  }
  return most;
}

}  // namespace

CheckpointSource source_of(const EngineOptions& options, bool has_values) {
  const auto files = find_sentence_files(options);
  return {.model = files ? files->transformer_folder : options.model,
          .hf_config_path = options.hf_config_path,
          .mmproj = options.mmproj,
          .has_values = has_values,
          .language_model_only = options.language_model_only,
          .wants_mistral_weights = options.load_format == "mistral",
          .wants_mistral_config = options.config_format == "mistral"};
}

LoadedModel::LoadedModel(const EngineOptions& options, ThreadPool& pool, std::size_t budget_bytes,
                         const LoadSettings& settings)
    : LoadedModel(open_checkpoint(source_of(options, !settings.headers_only)), options, pool,
                  budget_bytes, settings) {}

LoadedModel::LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options,
                         ThreadPool& pool, std::size_t budget_bytes,
                         const LoadSettings& settings) try
    : config_(with_overrides(checkpoint.config, options.hf_overrides)),
      remarks_(checkpoint.remarks),
      eos_token_ids_(read_eos_token_ids(checkpoint.side_configs, config_)),
      make_model_(find_family(config_)),
      ledger_(checkpoint.map_tensors()),
      sentence_files_(find_sentence_files(options)),
      purpose_(choose_purpose(options, config_, *ledger_, sentence_files_)),
      reader_(checkpoint.side_configs, config_, options.quantization, *ledger_),
      device_(settings.headers_only
                  ? ChosenDevice()
                  : open_device(options, settings.gpu_index, settings.num_local_ranks)),
      backend_(choose_backend(options, reader_, pool, settings, device_, unwrapped_backend_)),
      modules_(*ledger_, reader_, *backend_, settings.identity),
      cache_plan_(kv_type_of(options)),
      model_(make_model_({config_, modules_, cache_plan_, checkpoint.side_configs,
                          options.language_model_only, options.mm_processor_kwargs,
                          options.max_model_len, needs_logits(purpose_, sentence_files_)})),
      max_length_(find_max_length(options, *model_, sentence_files_)) {
  const bool may_decode = purpose_ == Purpose::kGenerate && !model_->is_bidirectional();
  // Classification heads are declared after this, so they stay as stored.
  if (options.int8_rounding && !may_decode) modules_.mark_layers_for_prefill();
  modules_.set_pooling(std::make_shared<const PoolingPlan>(
      plan_model({options, config_, checkpoint.side_configs, sentence_files_, purpose_,
                  !settings.headers_only},
                 *model_, modules_)));
  lacks_tower_ = !options.language_model_only && model_->vision() == nullptr &&
                 config_.is_object("vision_config");
  if (settings.headers_only) return;
  if (device_.gpu) {
    load_onto_gpu(*device_.gpu, pool);
  } else {
    modules_.load_matrices(pool, budget_bytes);
  }
  ledger_->require_all_used("Check that config.json belongs to these weights.");
} catch (...) {
  rethrow_with_gpu_refusals();
}

void LoadedModel::load_onto_gpu(const GpuInUse& gpu, ThreadPool& pool) {
  const auto shortage = [&] {
    std::size_t stored_bytes = 0;
    for (const StoredTensor* tensor : ledger_->with_prefix(""))
      stored_bytes += tensor->stored_bytes();
    return gpu_refusal(fmt::format(
        "{}: the weights, {} as stored, outgrew the {} that graft may take of the {}'s {}. Raise "
        "--gpu-memory-utilization, spread the model over several GPUs with --tensor-parallel-size, "
        "or use a more strongly quantized model or --quantization.",
        ledger_->source(), format_bytes(stored_bytes), format_bytes(gpu.budget_bytes), gpu.gpu.name,
        format_bytes(gpu.memory.total_bytes)));
  };
  try {
    modules_.load_matrices(pool, gpu.budget_bytes);
  } catch (const cuda::OutOfDeviceMemory&) {
    throw shortage();
  } catch (const OptionError&) {
    if (modules_.size_bytes() > gpu.budget_bytes) throw shortage();
    throw;
  }
}

KvCache LoadedModel::make_cache_for_one(int num_blocks, int max_chunk_tokens) const {
  CacheSize size{.num_slots = 1, .max_chunk_tokens = max_chunk_tokens};
  for (const CacheCosts::Group& group : cache_plan_.costs(*backend_).groups) {
    size.groups.push_back({group.attention_window, num_blocks});
  }
  return {cache_plan_, *backend_, size};
}

void LoadedModel::describe(EngineInfo& info) const {
  info.model_type = config_.require<std::string>("model_type");
  info.vocab_size = model_->vocab_size();
  const PoolingPlan& plan = *modules_.pooling();
  info.tasks = plan.tasks;
  info.pooling = plan.info;
  if (!plan.has(Task::kGenerate)) info.notes.push_back(describe_plan(plan));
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
  if (device_.gpu) {
    info.device = "cuda";
    info.gpu_name = device_.gpu->gpu.name;
    info.num_gpus = device_.gpu->num_gpus;
  }
  device_.log.add_to(info);
  info.weight_bytes = modules_.size_bytes();
  std::ranges::copy(remarks_.notes, std::back_inserter(info.notes));
  std::ranges::copy(remarks_.warnings, std::back_inserter(info.warnings));
  std::ranges::copy(modules_.describe_formats(), std::back_inserter(info.notes));
  std::ranges::copy(ledger_->describe_skipped(), std::back_inserter(info.notes));
  if (const auto unread = list_unread_files(ledger_->source(), *ledger_); !unread.empty()) {
    // Repositories often hold the same weights in another format too.
    const auto is_mistrals = [](const std::string& name) {
      return name.starts_with("consolidated");
    };
    const std::filesystem::path read = ledger_->with_prefix("").front()->file->name();
    const auto is_other_format = [&](const std::string& name) {
      return name.starts_with("pytorch_model") || name.ends_with(".gguf") || is_mistrals(name) ||
             (is_mistrals(read.filename()) && name.starts_with("model"));
    };
    const auto odd = std::ranges::find_if_not(unread, is_other_format);
    (odd == unread.end() ? info.notes : info.warnings)
        .push_back(fmt::format("{} of the folder's files of weights, such as '{}', are not read.",
                               unread.size(), printable(odd == unread.end() ? unread[0] : *odd)));
  }
  std::ranges::copy(model_->warnings(), std::back_inserter(info.warnings));
  if (lacks_tower_) {
    info.warnings.emplace_back(
        "config.json describes a vision tower, but the weights have none, so images are refused. "
        "If that is meant, say so with --language-model-only.");
  }
  if (const auto assumed = config_.assumed_values(); !assumed.empty()) {
    info.notes.push_back(fmt::format("Assumed for config.json: {}.", fmt::join(assumed, ", ")));
  }
}

}  // namespace graft
