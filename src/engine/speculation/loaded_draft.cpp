#include "engine/speculation/loaded_draft.h"

#include <algorithm>

#include "engine/options.h"

namespace graft {
namespace {

CheckpointSource draft_source(const NetworkSettings& settings, const EngineOptions& options) {
  CheckpointSource source =
      settings.model.empty() ? source_of(options, true) : CheckpointSource{.model = settings.model};
  source.mmproj.clear();
  source.language_model_only = true;
  return source;
}

// A head in the target's own checkpoint is quantized at load as the target is.
const std::string& draft_quantization(const NetworkSettings& settings,
                                      const EngineOptions& options) {
  return settings.model.empty() && settings.quantization.empty() ? options.quantization
                                                                 : settings.quantization;
}

// What one token multiplies by, except that it counts every expert.
double matrix_bytes(const ModuleTable& modules) {
  std::size_t total = 0;
  for (const Module& module : modules.all())
    total += module.weight ? module.weight->size_bytes() : 0;
  return static_cast<double>(total);
}

}  // namespace

LoadedDraft::LoadedDraft(const NetworkSettings& settings, const EngineOptions& options,
                         const LoadedModel& target, Backend& backend, ThreadPool& pool,
                         std::size_t budget_bytes)
    : checkpoint_(open_checkpoint(draft_source(settings, options))),
      ledger_(checkpoint_.map_tensors()),
      reader_(checkpoint_.side_configs, checkpoint_.config, draft_quantization(settings, options),
              *ledger_),
      modules_(*ledger_, reader_, backend),
      cache_plan_(kv_type_of(options)) {
  const ModelParts parts{.config = checkpoint_.config,
                         .modules = modules_,
                         .cache_plan = cache_plan_,
                         .side_configs = checkpoint_.side_configs,
                         .language_model_only = true,
                         .max_model_len = options.max_model_len};
  const DraftTarget base{target.config(), target.modules().token_embedding(),
                         [&]() -> const Module& { return borrow_head(target, backend); }};
  if (settings.method == DraftMethod::kMtp) {
    network_ = make_mtp_head(parts, base);
    name_ = "the MTP head of ";
  } else if (settings.method == DraftMethod::kEagle3 || is_eagle3(parts.config)) {
    network_ = make_eagle3_head(parts, base);
    name_ = "the EAGLE-3 head ";
  } else {
    network_ = make_draft_model(parts);
    name_ = "the model ";
  }
  name_ += ledger_->source();
  modules_.load_matrices(pool, budget_bytes);
  // The rest of an MTP head's checkpoint is the target.
  if (settings.method != DraftMethod::kMtp) {
    ledger_->require_all_used("Check that config.json belongs to these weights.");
  }
  const std::size_t head_bytes =
      borrowed_head_ != nullptr ? borrowed_head_->weight->size_bytes() : 0;
  size_ratio_ = (matrix_bytes(modules_) + static_cast<double>(head_bytes)) /
                std::max(1.0, matrix_bytes(target.modules()));
}

const Module& LoadedDraft::borrow_head(const LoadedModel& target, Backend& backend) {
  const Module& head = target.modules().head();
  borrowed_head_ = &head;
  if (&backend == &target.backend()) return head;
  head_copy_ = {.name = head.name, .kind = head.kind, .rows = head.rows, .cols = head.cols};
  head_copy_.weight = backend.make_weight(target.modules().read(head).weight, head.use);
  target.modules().release(head);
  borrowed_head_ = &head_copy_;
  return head_copy_;
}

std::size_t LoadedDraft::size_bytes() const {
  return modules_.size_bytes() + (head_copy_.weight ? head_copy_.weight->size_bytes() : 0);
}

}  // namespace graft
