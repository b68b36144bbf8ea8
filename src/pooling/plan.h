#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/operands.h"
#include "base/digest.h"
#include "graft/pooling.h"
#include "pooling/mode.h"

namespace graft {

struct Module;

// What a model offers to every plan, be it its own or an adapter's.
struct PoolingBasis {
  int hidden_size = 0;
  bool is_bidirectional = false;
  int num_token_types = 0;
  int num_logits = 0;  // 0 if the model has no head for tokens' logits
  // As in ClassifierSpecs. Any of the modules may be absent.
  PoolingMode classifier_mode = PoolingMode::kFirst;
  std::vector<const Module*> sequence_head;
  std::vector<const Module*> token_head;

  [[nodiscard]] const std::vector<const Module*>& head_for(Task task) const {
    return task == Task::kTokenClassify ? token_head : sequence_head;
  }
};

// activation(weight x + bias), and with a residual connection plus x, or `shortcut` times x.
struct DenseLayer {
  std::shared_ptr<const Weight> weight;
  std::shared_ptr<const Vector> bias;  // may be null, as may `shortcut`
  std::shared_ptr<const Weight> shortcut;
  Activation activation = Activation::kIdentity;
  bool is_residual = false;
};

// The labels' logits are those of these tokens, less that of `baseline`.
struct LabelTokens {
  std::vector<TokenId> ids;
  std::optional<TokenId> baseline;
};

// Which tasks a model, or a model with an adapter, can do, and how each turns hidden states into
// values. They are pooled, unless the task is by token, and then pass through one of: `dense`, the
// family's classification head, or the model's own head and `label_tokens`.
struct PoolingPlan {
  PoolingBasis basis;
  std::vector<Task> tasks;
  PoolingInfo info;
  std::vector<PoolingMode> modes;

  std::vector<DenseLayer> dense;
  bool uses_family_head = false;
  std::optional<LabelTokens> label_tokens;

  // For embeddings. A request without PoolingParams::dimensions is cut to `default_dimensions`
  // before it is normalized, and to info.embedding_size after.
  bool takes_dimensions = true;
  std::optional<int> default_dimensions;
  // For labels. Their logits become (logit - logit_mean) / logit_sigma.
  bool activates = true;
  float logit_mean = 0.0F;
  float logit_sigma = 1.0F;
  // For the tasks by token: the only token that gets values, and the only columns that are kept.
  std::optional<TokenId> step_tag_id;
  std::vector<int> kept_columns;

  Digest dense_digest;
  std::size_t dense_bytes = 0;

  [[nodiscard]] bool has(Task task) const;
  // A layer that takes several modes' results side by side cannot take a single token's state.
  [[nodiscard]] bool uses_dense(Task task) const {
    return !dense.empty() && (task != Task::kTokenEmbed || modes.size() == 1);
  }
  // A hash of what the values depend on.
  [[nodiscard]] Digest digest() const;
  void set_modes(std::vector<PoolingMode> chosen);
  // One label gets a sigmoid, and more a softmax.
  void set_labels(std::vector<std::string> labels);
};

constexpr bool is_by_token(Task task) {
  return task == Task::kTokenEmbed || task == Task::kTokenClassify;
}
constexpr bool is_embedding(Task task) { return task == Task::kEmbed || task == Task::kTokenEmbed; }
// As vLLM has it, such as "token_embed".
std::string_view name_of(Task task);

PoolingPlan generation_plan(const PoolingBasis& basis);
// vLLM's default: the first token of an encoder or the last of a decoder, normalized.
PoolingPlan embedding_plan(const PoolingBasis& basis);
// `task` is kClassify or kTokenClassify.
PoolingPlan classifier_plan(const PoolingBasis& basis, Task task, std::vector<std::string> labels);
PoolingPlan label_token_plan(const PoolingBasis& basis, LabelTokens tokens,
                             std::vector<std::string> labels);

}  // namespace graft
