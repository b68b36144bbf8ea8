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
  std::shared_ptr<const EmbeddingTable> lora_table;  // [tokens, rank], with the scale in it
  // DoRA's factor for each output, or what replaces the gain of a norm or a parameter.
  std::shared_ptr<const Vector> gain;

  // These replace the module's own.
  std::shared_ptr<const Weight> weight;
  std::shared_ptr<const EmbeddingTable> table;
  std::shared_ptr<const Vector> bias;

  // Row i replaces that of token_ids[i], in a head or in an embedding. The ids ascend.
  std::vector<TokenId> token_ids;
  std::shared_ptr<const Weight> token_weight;
  std::shared_ptr<const EmbeddingTable> token_table;

  // A linear module as this leaves it.
  [[nodiscard]] Projection applied_to(const Module& module) const;
};

// By module id, for only the modules that change.
using ModuleOverrides = std::unordered_map<int, ModuleOverride>;

class LoraAdapter;

// What makes an adapter an aLoRA.
struct Invocation {
  std::vector<TokenId> tokens;
  // The adapter before it is invoked: all of it but its LoRA. Null if that is nothing.
  std::shared_ptr<const LoraAdapter> dormant;
};

// An adapter as it is served: bound to one model's modules and laid out by its backend.
class LoraAdapter final : public Adapter {
 public:
  // Makes a bank for each layer whose experts it changes, and adds those to `info.size_bytes`.
  LoraAdapter(const ModuleTable& model, ModuleOverrides overrides, Digest digest, AdapterInfo info,
              Invocation invocation = {});

  [[nodiscard]] const AdapterInfo& info() const override { return info_; }
  [[nodiscard]] const ModuleOverride& override_of(const Module& module) const;
  // The model's own bank, if the adapter changes none of the layer's experts.
  [[nodiscard]] const ExpertBank& bank_of(const ExpertLayer& layer) const;
  [[nodiscard]] bool replaces_matrices() const { return replaces_matrices_; }
  // Whether it has embeddings of its own for some tokens, which the host has to pick out by id.
  [[nodiscard]] bool has_token_rows() const { return has_token_rows_; }
  // Covers all that shapes the adapter's effect once it is on, and neither its name nor its path.
  [[nodiscard]] const Digest& digest() const { return digest_; }
  [[nodiscard]] bool belongs_to(const ModuleTable& model) const {
    return model.identity() == model_identity_;
  }

  // The first token that the adapter is on for: 0, or for an aLoRA the start of the prompt's last
  // invocation. Without one it is beyond any sequence. dormant() applies to the tokens before.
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
  Invocation invocation_;
};

}  // namespace graft
