#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/process_limits.h"
#include "engine/loading/loaded_model.h"
#include "engine/options.h"
#include "graft/inspect.h"
#include "inspect/problems.h"
#include "inspect/values.h"
#include "lora/adapter_pooling.h"
#include "lora/peft_adapter.h"
#include "pooling/plan.h"

namespace graft {
namespace {

void describe_matrices(const ModuleTable& modules, CheckpointFacts& facts) {
  std::map<std::string, FormatGroup> groups;
  for (const Module& module : modules.all()) {
    if (!module.is_matrix() || module.tied_to != nullptr) continue;
    if (module.kind == Module::Kind::kLinear && module.num_experts == 0 && !module.is_bare) {
      facts.linears.push_back({module.name, module.rows, module.cols});
    }
    const auto describe = [&] {
      const std::string format = modules.read(module).format;
      FormatGroup& group = groups.try_emplace(format, FormatGroup{format}).first->second;
      group.modules.push_back(module.name);
      group.num_parameters += product(module.rows, module.cols);
    };
    record(attempt(describe), facts.problems);
  }
  for (auto& [format, group] : groups) facts.formats.push_back(std::move(group));
  std::ranges::stable_sort(facts.formats, std::greater(), &FormatGroup::num_parameters);
}

void describe_ledger(const Ledger& ledger, CheckpointFacts& facts) {
  // A module that failed leaves its tensors unused, so report unused tensors only if none failed.
  if (facts.problems.empty()) {
    const auto balance = [&] {
      ledger.require_all_used("Check that config.json belongs to these weights.");
    };
    record(attempt(balance), facts.problems);
  }
  for (const StoredTensor* tensor : ledger.with_prefix("")) {
    facts.stored_bytes += tensor->stored_bytes();
  }
  for (const auto& [reason, tensors] : ledger.skipped()) {
    SkippedTensors& skipped = facts.skipped.emplace_back(SkippedTensors{reason});
    for (const StoredTensor* tensor : tensors) {
      skipped.names.push_back(tensor->stored_name());
      facts.stored_bytes -= tensor->stored_bytes();
    }
  }
}

void describe_model(const EngineOptions& options, const LoadedModel& loaded,
                    CheckpointFacts& facts) {
  EngineInfo info;
  loaded.describe(info);
  facts.model_type = info.model_type;
  facts.vocab_size = info.vocab_size;
  facts.max_model_len = options.max_model_len.value_or(loaded.max_length());
  facts.eos_token_ids = info.eos_token_ids;
  facts.assumed = loaded.config().assumed_values();
  facts.config_json = loaded.config().json().dump();
  const Module& head = loaded.modules().head();
  facts.stored_head = head.tied_to == nullptr && !head.is_absent() ? head.name : "";
  facts.may_be_rescaled = info.may_be_rescaled;
  facts.is_awq = info.is_awq;
  facts.tasks = info.tasks;
  facts.pooling = info.pooling;
  if (info.pooling.is_bidirectional) return;
  const CacheCosts costs = loaded.cache_plan().costs(loaded.backend());
  facts.sequence_bytes =
      costs.max_held_bytes(facts.max_model_len, options.max_num_batched_tokens) + costs.slot_bytes;
}

void describe_gpu_room(const EngineOptions& options, CheckpointFacts& facts) {
  start_on_best_device(options, [&](const EngineOptions& settled) {
    if (const auto gpu = open_device(settled).gpu) {
      facts.gpu_name = gpu->gpu.name;
      facts.gpu_available_bytes = gpu->budget_bytes;
    }
  });
}

AdapterFacts describe_adapter(const PeftAdapter& adapter, const ModuleTable& modules) {
  const auto plan = plan_adapter(adapter, modules);
  AdapterFacts facts{.invocation_tokens = adapter.config.invocation_tokens(),
                     .warnings = adapter.warnings,
                     .tasks = plan->tasks,
                     .pooling = plan->info};
  for (const auto& [id, change] : adapter.changes) {
    std::ranges::for_each(change.tensors(), &StoredTensor::require_finite);
    if (change.lora_a && change.lora_b) {
      facts.lora_modules.push_back(change.module->name);
      facts.rank = std::max(facts.rank, static_cast<int>(change.lora_a->shape[0]));
    }
    if (change.weight || change.bias || change.token_rows) {
      facts.replaced_modules.push_back(change.module->name);
    }
  }
  facts.is_untrained = is_untrained(adapter);
  return facts;
}

}  // namespace

CheckpointFacts inspect_checkpoint(const EngineOptions& options,
                                   const std::vector<std::filesystem::path>& adapters,
                                   bool reads_values) {
  check_options(options);
  const ProcessLimits limits = probe_process_limits();
  ThreadPool pool(num_threads_of(options, limits));
  CheckpointFacts facts{.available_bytes = limits.memory_available_bytes};
  std::unique_ptr<LoadedModel> loaded;
  const auto lay_out = [&] {
    loaded = std::make_unique<LoadedModel>(options, pool, 0, LoadSettings{.headers_only = true});
    describe_model(options, *loaded, facts);
  };
  record(attempt(lay_out), facts.problems);
  if (!facts.problems.empty()) return {facts.problems};

  describe_gpu_room(options, facts);
  describe_matrices(loaded->modules(), facts);
  describe_ledger(loaded->modules().ledger(), facts);
  if (reads_values && facts.problems.empty()) {
    record(attempt([&] { inspect_values(options, *loaded, pool, facts); }), facts.problems);
  }
  for (const std::filesystem::path& folder : adapters) {
    AdapterFacts& adapter = facts.adapters.emplace_back();
    const auto problem = attempt([&] {
      adapter =
          describe_adapter(read_peft_adapter(folder, loaded->modules(), options.expert_lora_layout),
                           loaded->modules());
    });
    record(problem, adapter.problems);
  }
  return facts;
}

}  // namespace graft
