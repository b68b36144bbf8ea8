#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "backend/operands.h"
#include "graft/engine.h"

namespace graft {

struct PoolingPlan;

// What a step has computed for a pooling request, before any normalization or activation.
struct PooledPart {
  std::vector<float> values;
  bool is_first = false;
  bool is_last = false;
  bool is_finite = true;
};

// The part of a Sequence that only a pooling request has.
struct PoolingJob {
  Task task = Task::kEmbed;
  const PoolingPlan* plan = nullptr;  // the model's, or that of the sequence's adapter
  PoolingParams params;
  std::vector<TokenId> token_types;  // may be empty
  // The tokens whose hidden states are read. For a causal model they end with the prompt.
  TokenRange pooled;

  // What earlier chunks have given: a row for each of the plan's modes, or the values of their
  // tokens. The chunk that holds pooled.begin starts afresh, so a sequence may restart at any time.
  std::shared_ptr<OwnedTensor> partial;
  std::vector<float> values;

  // Adds a finite part. After the last one, returns true.
  bool add(PooledPart& part);
  // After the last part: moves the finished values to `output`.
  void finish(Output& output);
};

// The request's task, be it set by `task` or by `classify`.
inline Task task_of(const Request& request) {
  return request.classify && request.task == Task::kGenerate ? Task::kClassify : request.task;
}

// Throws RequestError unless `plan` has the request's task.
void check_task(const Request& request, const PoolingPlan& plan);

// For a pooling request whose prompt is not empty. Drops the tokens that a causal model need not
// compute from the request. Throws RequestError.
PoolingJob make_pooling_job(Request& request, const PoolingPlan& plan,
                            std::optional<TokenId> pad_token_id);

}  // namespace graft
