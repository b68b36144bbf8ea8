#pragma once

#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "base/digest.h"
#include "graft/adapter.h"
#include "modules/module_table.h"

namespace graft {

// What an adapter changes in one module. A null pointer changes nothing.
struct ModuleOverride {
  // A linear layer adds scale * B (A x). An embedding adds B times the token's row of `lora_table`.
  std::shared_ptr<const Weight> lora_a;  // [rank, inputs]
  std::shared_ptr<const Weight> lora_b;  // [outputs, rank]
  float scale = 0.0F;
  std::shared_ptr<const EmbeddingTable> lora_table;  // [tokens, rank], premultiplied by the scale
  // DoRA's gain for each output, or the replacement weight of a norm or a vector parameter.
  std::shared_ptr<const Vector> gain;

  // These replace the module's own.
  std::shared_ptr<const Weight> weight;
  std::shared_ptr<const EmbeddingTable> table;
  std::shared_ptr<const Vector> bias;

  // Row i of token_weight (for a head) or token_table (for an embedding) replaces the row of
  // token_ids[i]. The ids are in ascending order.
  std::vector<TokenId> token_ids;
  std::shared_ptr<const Weight> token_weight;
  std::shared_ptr<const EmbeddingTable> token_table;

  // The weight and terms of a linear module with this override applied.
  [[nodiscard]] Projection applied_to(const Module& module) const;
};

// By module id, for only the modules that change.
using ModuleOverrides = std::unordered_map<int, ModuleOverride>;

class LoraAdapter;

// The invocation tokens of an activated LoRA (aLoRA), and what applies before them.
struct Invocation {
  std::vector<TokenId> tokens;
  // What applies before the invocation: the adapter without its LoRA. Null if that is empty.
  std::shared_ptr<const LoraAdapter> dormant;
};

// An adapter as it is served: bound to one model's modules and laid out by its backend.
class LoraAdapter final : public Adapter {
 public:
  // Builds an ExpertBank for each layer whose experts the adapter changes, and adds the banks' size
  // to `info.size_bytes`.
  LoraAdapter(const ModuleTable& model, ModuleOverrides overrides, Digest digest, AdapterInfo info,
              std::shared_ptr<const PoolingPlan> pooling, Invocation invocation = {});

  [[nodiscard]] const AdapterInfo& info() const override { return info_; }
  [[nodiscard]] const ModuleOverride& override_of(const Module& module) const;
  [[nodiscard]] const PoolingPlan& pooling() const { return *pooling_; }
  // The model's own bank, if the adapter changes none of the layer's experts.
  [[nodiscard]] const ExpertBank& bank_of(const ExpertLayer& layer) const;
  [[nodiscard]] bool replaces_matrices() const { return replaces_matrices_; }
  // Whether the adapter replaces some tokens' embeddings. The host must then know each token's id.
  [[nodiscard]] bool has_token_rows() const { return has_token_rows_; }
  // A hash of all that determines the adapter's effect once active, but not its name or path.
  [[nodiscard]] const Digest& digest() const { return digest_; }
  [[nodiscard]] bool belongs_to(const ModuleTable& model) const {
    return model.identity() == model_identity_;
  }

  // The first position at which the adapter is active: 0, or for an aLoRA the start of the last
  // invocation in the prompt, or INT_MAX if there is none. dormant() applies to earlier positions.
  [[nodiscard]] int find_start(std::span<const TokenId> prompt) const;
  [[nodiscard]] const LoraAdapter* dormant() const { return invocation_.dormant.get(); }

 private:
  [[nodiscard]] bool changes(const ExpertLayer& layer) const;
  [[nodiscard]] std::size_t bank_bytes() const;

  Digest model_identity_;
  ModuleOverrides overrides_;
  std::vector<std::unique_ptr<ExpertBank>> banks_;  // by layer id; null where nothing changes
  bool replaces_matrices_;
  bool has_token_rows_;
  Digest digest_;
  AdapterInfo info_;
  std::shared_ptr<const PoolingPlan> pooling_;
  Invocation invocation_;
};

}  // namespace graft
