#pragma once

#include <memory>
#include <string>

#include "engine/loading/loaded_model.h"
#include "engine/speculation/speculative_config.h"
#include "models/drafts/draft_network.h"

namespace graft {

// A draft network's checkpoint, made ready to run beside its target.
class LoadedDraft {
 public:
  // `backend` is the target's, or under tensor parallelism the part that is this rank's own. Both
  // it and `target` must outlive this. Throws as LoadedModel does, or std::bad_alloc.
  LoadedDraft(const NetworkSettings& settings, const EngineOptions& options,
              const LoadedModel& target, Backend& backend, ThreadPool& pool,
              std::size_t budget_bytes);

  [[nodiscard]] const DraftNetwork& network() const { return *network_; }
  [[nodiscard]] const CachePlan& cache_plan() const { return cache_plan_; }
  [[nodiscard]] std::size_t size_bytes() const;
  // The weight bytes that one of its passes reads, over those of one of the target's steps.
  [[nodiscard]] double size_ratio() const { return size_ratio_; }
  // Such as "the MTP head of FOLDER".
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  const Module& borrow_head(const LoadedModel& target, Backend& backend);

  Checkpoint checkpoint_;
  std::unique_ptr<Ledger> ledger_;
  WeightReader reader_;
  ModuleTable modules_;
  CachePlan cache_plan_;
  Module head_copy_;  // of the target's head, if a head needs it and the ranks share it
  const Module* borrowed_head_ = nullptr;
  std::unique_ptr<DraftNetwork> network_;
  double size_ratio_ = 0.0;
  std::string name_;
};

}  // namespace graft
