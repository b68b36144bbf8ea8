#include "layers/embedding.h"

#include <algorithm>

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
  for (int row = 0; row < out.rows; ++row) {
    const auto found = std::ranges::lower_bound(change.token_ids, tokens[row]);
    if (found == change.token_ids.end() || *found != tokens[row]) continue;
    const auto index = static_cast<TokenId>(found - change.token_ids.begin());
    backend.embed(*change.token_table, {&index, 1}, out.slice(row, row + 1));
  }
}

}  // namespace

Tensor Embedding::operator()(const Rows& rows, std::span<const TokenId> all_tokens) const {
  Backend& backend = *rows.backend;
  const Tensor all = rows.allocate(module_->cols);
  for (const Segment& segment : rows.segments) {
    const ModuleOverride& change = segment.override_of(*module_);
    const Tensor out = all.slice(segment.begin, segment.end);
    const auto tokens = all_tokens.subspan(segment.begin, out.rows);
    backend.embed(change.table ? *change.table : *module_->table, tokens, out);
    if (change.token_table) replace_tokens(backend, change, tokens, out);
    if (change.lora_table) add_delta(backend, change, tokens, out);
    if (change.gain) backend.scale_columns(out, *change.gain);
  }
  return all;
}

}  // namespace graft
