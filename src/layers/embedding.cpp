#include "layers/embedding.h"

#include <algorithm>
#include <cassert>

#include "layers/linear.h"

namespace graft {
namespace {

void add_delta(Backend& backend, const ModuleOverride& change, std::span<const TokenId> tokens,
               Tensor out) {
  const Arena::Scope temporaries(backend.arena());
  const Tensor low_rank = backend.allocate(out.rows, change.lora_b->cols());
  backend.embed(*change.lora_table, tokens, low_rank);
  backend.add_to(out, multiply(backend, low_rank, *change.lora_b));
}

void replace_tokens(Backend& backend, const ModuleOverride& change, std::span<const TokenId> tokens,
                    Tensor out) {
  std::vector<int> rows;
  std::vector<TokenId> indexes;  // into the adapter's table
  for (int row = 0; row < out.rows; ++row) {
    assert(tokens[row] >= 0);
    const auto found = std::ranges::lower_bound(change.token_ids, tokens[row]);
    if (found == change.token_ids.end() || *found != tokens[row]) continue;
    rows.push_back(row);
    indexes.push_back(static_cast<TokenId>(found - change.token_ids.begin()));
  }
  const Arena::Scope temporaries(backend.arena());
  const Tensor own = backend.allocate(static_cast<int>(rows.size()), out.cols);
  backend.embed(*change.token_table, indexes, own);
  backend.scatter_rows(own, rows, out);
}

}  // namespace

Embedding::Embedding(const WeightScope& scope, int num_tokens, int width,
                     std::optional<float> norm_eps)
    : module_(&scope.table->add_embedding(scope.name, num_tokens, width, norm_eps.has_value())) {
  if (norm_eps) norm_.emplace(scope.table->backend(), width, *norm_eps);
}

Tensor Embedding::operator()(const Rows& rows, std::span<const TokenId> all_tokens) const {
  Backend& backend = *rows.backend;
  const Tensor all = rows.allocate(module_->cols);
  const auto are_alike = [&](const Segment& a, const Segment& b) { return is_same_for(a, b); };
  rows.for_each_run(are_alike, [&](std::span<const Segment> run) {
    const ModuleOverride& change = run.front().override_of(*module_);
    const Tensor out = all.slice(run.front().begin, run.back().end);
    const auto tokens = all_tokens.subspan(run.front().begin, out.rows);
    backend.embed(change.table ? *change.table : *module_->table, tokens, out);
    if (change.token_table) replace_tokens(backend, change, tokens, out);
    if (norm_) norm_->in_place(backend, out);
    if (change.lora_table) add_delta(backend, change, tokens, out);
    if (change.gain) backend.scale_columns(out, *change.gain);
  });
  return all;
}

bool Embedding::is_same_for(const Segment& a, const Segment& b) const {
  const ModuleOverride& one = a.override_of(*module_);
  const ModuleOverride& other = b.override_of(*module_);
  return one.table == other.table && one.token_table == other.token_table &&
         one.lora_table == other.lora_table && one.gain == other.gain;
}

}  // namespace graft
