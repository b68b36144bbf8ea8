#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/side_configs.h"
#include "pooling/plan.h"

// What a config.json says about a classifier's outputs. These throw CheckpointError.

namespace graft {

// From id2label or num_labels. Unset if the config has neither.
std::optional<int> count_labels(const Config& config);

// From id2label, which must have `count` entries. Unset if it is blank.
std::optional<std::vector<std::string>> read_labels(const Config& config, int count);

// As transformers names them: LABEL_0, LABEL_1 and so on.
std::vector<std::string> numbered_labels(int count);

// A PoolingInfo::activation, from a cross-encoder's setting or else from problem_type. Unset if the
// config has neither.
std::optional<std::string> read_label_activation(const Config& config);

// The same from one key, which names a class of torch.nn.
std::optional<std::string> read_label_activation(const Config& config, const char* key);

// The plan that vLLM's classifier_from_token describes. Tokens are looked up in tokenizer.json.
PoolingPlan read_label_token_plan(const PoolingBasis& basis, const Config& config,
                                  const SideConfigs& side_configs);

// Fails unless `id`, the value of `key`, is one of the model's `num_logits` tokens.
TokenId checked_label_token(const Config& config, const char* key, std::int64_t id, int num_logits);

}  // namespace graft
