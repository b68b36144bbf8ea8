#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/thread_pool.h"
#include "checkpoint/checkpoint.h"
#include "engine/loading/device_choice.h"
#include "engine/pooling/purpose.h"
#include "graft/engine.h"
#include "models/model.h"

namespace graft {

namespace cpu {
struct KernelTable;
}

// Settings for inspecting a checkpoint or loading one rank's shard. The defaults load it whole.
struct LoadSettings {
  // Declares the modules, but does not load matrices or check the ledger for unused tensors.
  bool headers_only = false;
  const cpu::KernelTable* kernels = nullptr;  // in place of the options' instruction set
  std::function<std::unique_ptr<Backend>(std::unique_ptr<Backend>)> wrap_backend;
  Digest identity = Digest::random();  // becomes ModuleTable::identity()
  int gpu_index = 0;  // added to the one that the options name, modulo the number of GPUs
  // The ranks on this machine. Those that land on the same GPU split its budget evenly.
  int num_local_ranks = 1;
};

CheckpointSource source_of(const EngineOptions& options, bool has_values);

// A checkpoint made ready to run: the files, the backend that suits them, and the model over both.
class LoadedModel {
 public:
  // Takes options that start_on_best_device() gave. Throws CheckpointError, or OptionError, as when
  // the weights exceed `budget_bytes` on the CPU, or GpuInUse::budget_bytes on a GPU.
  LoadedModel(const EngineOptions& options, ThreadPool& pool, std::size_t budget_bytes,
              const LoadSettings& settings = {});

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const ModuleTable& modules() const { return modules_; }
  [[nodiscard]] const CachePlan& cache_plan() const { return cache_plan_; }
  [[nodiscard]] Backend& backend() const { return *backend_; }
  // The backend inside LoadSettings::wrap_backend, such as one rank's own.
  [[nodiscard]] Backend& unwrapped_backend() const { return *unwrapped_backend_; }
  // Unset on the CPU.
  [[nodiscard]] const std::optional<GpuInUse>& gpu() const { return device_.gpu; }

  // What max_model_len is by default, or if the options set it, the most that it should be.
  [[nodiscard]] int max_length() const { return max_length_; }

  // A cache for one sequence: `num_blocks` in each group, and one slot.
  [[nodiscard]] KvCache make_cache_for_one(int num_blocks, int max_chunk_tokens) const;

  // Fills in the fields of `info` that depend on the checkpoint and the device.
  void describe(EngineInfo& info) const;

 private:
  LoadedModel(const Checkpoint& checkpoint, const EngineOptions& options, ThreadPool& pool,
              std::size_t budget_bytes, const LoadSettings& settings);

  void load_onto_gpu(const GpuInUse& gpu, ThreadPool& pool);

  Config config_;
  Remarks remarks_;
  std::vector<TokenId> eos_token_ids_;
  ModelFactory make_model_;
  std::unique_ptr<Ledger> ledger_;
  std::optional<SentenceFiles> sentence_files_;
  Purpose purpose_;
  WeightReader reader_;
  ChosenDevice device_;
  Backend* unwrapped_backend_ = nullptr;  // set while backend_ is made
  std::unique_ptr<Backend> backend_;
  ModuleTable modules_;
  CachePlan cache_plan_;
  std::unique_ptr<Model> model_;
  int max_length_ = 0;
  bool lacks_tower_ = false;
};

}  // namespace graft
