#include "lora/bind_adapter.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <utility>

#include "lora/adapter_pooling.h"
#include "lora/dora.h"
#include "lora/matrices.h"
#include "pooling/plan.h"

namespace graft {
namespace {

// A copy in F16 of a BF16 model differs from it only by the rounding of subnormal numbers.
bool are_same(std::span<const float> a, std::span<const float> b) {
  return std::ranges::equal(a, b, [](float x, float y) { return std::abs(x - y) <= 0x1p-25F; });
}

bool are_same(const CanonicalWeight& saved, const CanonicalWeight& own) {
  std::vector<float> a(saved.cols);
  std::vector<float> b(own.cols);
  bool is_same = saved.rows == own.rows;
  for (int row = 0; is_same && row < saved.rows; ++row) {
    dequantize_row(saved, row, a);
    dequantize_row(own, row, b);
    is_same = are_same(a, b);
  }
  return is_same;
}

std::vector<float> served_values(const Module& module, const StoredTensor& saved,
                                 std::string_view parameter) {
  return (module.adds_one && parameter == "weight" ? shifted(saved, 1) : saved).to_floats();
}

// Builds the overrides in two passes: replaced weights, biases and token rows first, then LoRA and
// DoRA. Before its invocation, an aLoRA applies only the overrides of the first pass.
class Binder {
 public:
  Binder(const PeftAdapter& adapter, const ModuleTable& model, AdapterInfo info)
      : adapter_(adapter),
        model_(model),
        backend_(model.backend()),
        pooling_(plan_adapter(adapter, model)),
        digest_(model.identity()),
        info_(std::move(info)) {
    info_.warnings.insert(info_.warnings.end(), adapter.warnings.begin(), adapter.warnings.end());
    info_.base_model_name = adapter.config.text_of("base_model_name_or_path");
    info_.vocab_size = adapter.changes.at(model.token_embedding().id).rows();
    if (adapter.is_classifier) info_.num_labels = static_cast<int>(pooling_->info.labels.size());
    info_.tasks = pooling_->tasks;
    info_.pooling = pooling_->info;
    if (pooling_->dense_digest != model.pooling()->dense_digest)
      info_.size_bytes += pooling_->dense_bytes;
  }

  std::shared_ptr<const LoraAdapter> bind() {
    for (const auto& [id, change] : adapter_.changes) {
      if (change.weight) bind_weight(change);
      if (change.bias) bind_vector(change, *change.bias, "bias", override_of(change).bias);
      if (change.token_rows) bind_tokens(change);
    }
    Invocation invocation{adapter_.config.invocation_tokens()};
    if (!invocation.tokens.empty() && digest_ != model_.identity()) {
      invocation.dormant =
          std::make_shared<LoraAdapter>(model_, overrides_, digest_, info_, pooling_);
    }
    for (const auto& [id, change] : adapter_.changes) {
      if (change.lora_a) bind_lora(change);
      if (change.lora_bias) bind_lora_bias(change);
      if (change.magnitude) bind_dora(change);
    }
    digest_ = digest_.with_bytes(std::as_bytes(std::span(invocation.tokens)))
                  .with_value(pooling_->digest());
    info_.digest = fmt::format("{:016x}{:016x}", digest_.high, digest_.low);
    info_.num_modules = static_cast<int>(changed_.size());
    return std::make_shared<LoraAdapter>(model_, std::move(overrides_), digest_, std::move(info_),
                                         pooling_, std::move(invocation));
  }

 private:
  ModuleOverride& override_of(const ModuleChange& change) { return overrides_[change.module->id]; }

  // Hashes a tensor into the adapter's digest. Every tensor with an effect must pass through here.
  const StoredTensor& use(const ModuleChange& change, std::string_view role,
                          const StoredTensor& tensor) {
    digest_ = digest_.with_value(change.module->id)
                  .with_text(role)
                  .with_value(tensor.dtype)
                  .with_bytes(tensor.bytes);
    changed_.insert(change.module->id);
    return tensor;
  }

  template <class T>
  std::unique_ptr<T> counted(std::unique_ptr<T> resource) {
    info_.size_bytes += resource->size_bytes();
    return resource;
  }

  std::unique_ptr<Weight> make_weight(const ModuleChange& change, const StoredTensor& tensor,
                                      WeightUse purpose) {
    const CanonicalWeight weight = dense_weight(tensor);
    const std::optional<LatentShape>& split = change.module->split;
    return counted(split ? backend_.make_split_weight(weight, *split, purpose)
                         : backend_.make_weight(weight, purpose));
  }

  std::unique_ptr<EmbeddingTable> make_table(const StoredTensor& tensor) {
    return counted(backend_.make_embedding_table(dense_weight(detached(tensor))));
  }

  void bind_vector(const ModuleChange& change, const StoredTensor& tensor, const char* parameter,
                   std::shared_ptr<const Vector>& out) {
    if (is_models_own(model_, *change.module, parameter, tensor)) return;
    use(change, parameter, tensor);
    out = counted(backend_.make_vector(served_values(*change.module, tensor, parameter)));
  }

  void bind_weight(const ModuleChange& change) {
    const Module& module = *change.module;
    const StoredTensor& saved = change.weight.value();
    ModuleOverride& out = override_of(change);
    if (!module.is_matrix()) return bind_vector(change, saved, "weight", out.gain);
    if (is_models_own(model_, module, "weight", saved)) return;
    use(change, "weight", saved);
    if (change.is_embedding()) {
      out.table = make_table(saved);
    } else {
      out.weight = make_weight(change, saved, module.use);
    }
  }

  void bind_tokens(const ModuleChange& change) {
    // If a token is listed twice, its last row wins, as in PEFT.
    std::map<TokenId, int> row_of;
    for (int row = 0; row < std::ssize(change.token_ids); ++row)
      row_of[change.token_ids[row]] = row;
    ModuleOverride& out = override_of(change);
    std::vector<int> order;
    for (const auto& [id, row] : row_of) {
      out.token_ids.push_back(id);
      order.push_back(row);
    }
    const StoredTensor rows = select_rows(change.token_rows.value(), order);
    use(change, "tokens", rows);
    digest_ = digest_.with_bytes(std::as_bytes(std::span(out.token_ids)));
    if (change.is_embedding()) {
      out.token_table = make_table(rows);
    } else {
      out.token_weight = make_weight(change, rows, change.module->use);
    }
  }

  void bind_lora(const ModuleChange& change) {
    const StoredTensor& a = use(change, "A", change.lora_a.value());
    digest_ = digest_.with_value(change.scale);
    ModuleOverride& out = override_of(change);
    out.lora_b = make_weight(change, use(change, "B", change.lora_b.value()), WeightUse::kAdapterB);
    if (change.is_embedding()) {
      out.lora_table = make_table(transposed(a, change.scale));
    } else {
      // The gate and up of a fused expert are bound one after the other, and share one A.
      if (last_a_.first == nullptr || change.module->split || !is_same_view(a, *last_a_.first)) {
        last_a_ = {change.module->split ? nullptr : &a,
                   make_weight(change, a, WeightUse::kAdapterA)};
      }
      out.lora_a = last_a_.second;
      out.scale = change.scale;
    }
    info_.rank = std::max(info_.rank, out.lora_b->cols());
  }

  void bind_lora_bias(const ModuleChange& change) {
    const std::vector<float> added = use(change, "lora_bias", change.lora_bias.value()).to_floats();
    std::vector<float> bias =
        change.bias ? change.bias->to_floats() : model_.read_vector(*change.module, "bias");
    bias.resize(added.size());
    for (std::size_t i = 0; i < bias.size(); ++i) bias[i] += change.scale * added[i];
    override_of(change).bias = counted(backend_.make_vector(std::move(bias)));
  }

  void bind_dora(const ModuleChange& change) {
    use(change, "magnitude", change.magnitude.value());
    override_of(change).gain = counted(backend_.make_vector(dora_gains(change, model_)));
  }

  const PeftAdapter& adapter_;
  const ModuleTable& model_;
  const Backend& backend_;
  std::shared_ptr<const PoolingPlan> pooling_;
  ModuleOverrides overrides_;
  std::set<int> changed_;  // module ids
  std::pair<const StoredTensor*, std::shared_ptr<const Weight>> last_a_;
  Digest digest_;
  AdapterInfo info_;
};

}  // namespace

bool is_models_own(const ModuleTable& model, const Module& module, const char* parameter,
                   const StoredTensor& saved) {
  if (module.is_absent()) return false;
  if (!module.is_matrix() || std::string_view(parameter) != "weight") {
    return are_same(served_values(module, saved, parameter), model.read_vector(module, parameter));
  }
  const bool is_same = are_same(dense_weight(saved), model.read(module).weight);
  model.release(module);
  return is_same;
}

std::shared_ptr<const LoraAdapter> bind_adapter(const PeftAdapter& adapter,
                                                const ModuleTable& model, AdapterInfo info) {
  return Binder(adapter, model, std::move(info)).bind();
}

}  // namespace graft
