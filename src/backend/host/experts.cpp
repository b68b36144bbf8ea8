#include <algorithm>
#include <limits>
#include <utility>
#include <vector>

#include "backend/host/host_backend.h"
#include "backend/host/routing.h"

namespace graft {
namespace {

struct HostExpertBank final : ExpertBank {
  explicit HostExpertBank(std::vector<Expert> all) : experts(std::move(all)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return experts.size() * sizeof(Expert); }

  std::vector<Expert> experts;
};

// One row's choice of one expert.
struct Pick {
  int index = 0;  // row * picks per row + the pick's index within its row
  int expert_id = 0;
  const Expert* expert = nullptr;
};

// Appends the ops that apply one projection to the picks, which are the rows of `out`.
void plan_projection(std::span<const Pick> picks, Projection Expert::*projection, Tensor out,
                     std::vector<LinearOp>& ops) {
  const Weight* weight = nullptr;
  for (int begin = 0, end = 1; begin < out.rows; begin = end++) {
    while (end < out.rows && picks[end].expert == picks[begin].expert) ++end;
    const Projection& next = picks[begin].expert->*projection;
    if (std::exchange(weight, next.weight) != next.weight) ops.push_back({weight, {}, {}, begin});
    LinearOp& op = ops.back();
    op.out = out.slice(op.first_row, end);
    LinearSegment& segment = op.segments.emplace_back(next.terms);
    segment.begin = begin - op.first_row;
    segment.end = end - op.first_row;
  }
}

// gating(gate(x), up(x)), where x has a row for each pick. The result has no columns if this rank's
// shard of the experts is empty.
Tensor gated_values(Backend& backend, Tensor x, std::span<const Pick> picks, const Gating& gating) {
  const Expert& any = *picks.front().expert;
  if (any.gate.weight == nullptr) return {nullptr, x.rows, 0};
  const Tensor gate = backend.allocate(x.rows, any.gate.weight->rows());
  const Tensor up = backend.allocate(any.up.weight == nullptr ? 0 : x.rows, gate.cols);
  std::vector<LinearOp> ops;
  plan_projection(picks, &Expert::gate, gate, ops);
  const auto num_gates = std::ssize(ops);
  plan_projection(picks, &Expert::up, up, ops);
  // Sort by first row: adjacent ops that read the same rows share one converted copy of them.
  std::ranges::inplace_merge(ops, ops.begin() + num_gates, {}, &LinearOp::first_row);
  if (up.rows > 0 && !gating.limit && gating.up_offset == 0) {
    backend.gated_linear(x, ops, gate, up, gating.activation);
    return gate;
  }
  backend.linear(x, ops);
  if (gating.limit) {
    backend.clamp(gate, -std::numeric_limits<float>::infinity(), *gating.limit);
    backend.clamp(up, -*gating.limit, *gating.limit);
  }
  backend.shift_columns(up, *backend.make_vector(std::vector(up.cols, gating.up_offset)));
  backend.activate(gate, gating.activation, up);
  return gate;
}

}  // namespace

std::unique_ptr<ExpertBank> HostBackend::make_expert_bank(std::vector<Expert> experts) const {
  return std::make_unique<HostExpertBank>(std::move(experts));
}

// Rows are grouped by expert, so that each expert's weights are read once.
void HostBackend::experts(const ExpertsOp& op) {
  if (op.x.rows == 0) return;
  const Arena::Scope temporaries(arena_);
  const int per_row = op.router.num_picks;
  const int num_picks = op.x.rows * per_row;
  std::vector<int> chosen(num_picks);
  std::vector<float> weights(num_picks);
  for_each_row(op.logits, [&](int row) {
    const Vector* bias =
        std::ranges::upper_bound(op.segments, row, {}, &ExpertSegment::end)->selection_bias;
    pick_experts({op.logits.row(row), product(op.logits.cols)}, op.router,
                 bias == nullptr ? std::span<const float>() : values_of(*bias),
                 std::span(chosen).subspan(product(row, per_row), per_row),
                 std::span(weights).subspan(product(row, per_row), per_row));
  });
  std::vector<Pick> picks;
  picks.reserve(num_picks);
  for (const ExpertSegment& segment : op.segments) {
    const auto& bank = static_cast<const HostExpertBank&>(*segment.bank);
    for (int i = segment.begin * per_row; i < segment.end * per_row; ++i) {
      picks.push_back({i, chosen[i], &bank.experts[chosen[i]]});
      if (segment.expert_scales != nullptr) {
        weights[i] *= values_of(*segment.expert_scales)[chosen[i]];
      }
    }
  }
  std::ranges::stable_sort(picks, {}, &Pick::expert_id);

  std::vector<int> sources(num_picks);  // for each grouped row, its row of x
  std::vector<int> places(num_picks);   // for each pick, its grouped row
  std::vector<float> input_weights(num_picks, 1.0F);
  for (int row = 0; row < num_picks; ++row) {
    const int index = picks[row].index;
    sources[row] = index / per_row;
    places[index] = row;
    if (op.router.weighs_inputs) std::swap(input_weights[row], weights[index]);
  }

  // The results overwrite the inputs, in one buffer.
  float* const grouped = allocate(num_picks, std::max(op.x.cols, op.out.cols)).data;
  const Tensor inputs{grouped, num_picks, op.x.cols};
  const Tensor results{grouped, num_picks, op.out.cols};
  mix_rows(op.x, sources, input_weights, inputs);
  Tensor gated = gated_values(*this, inputs, picks, op.gating);
  if (op.gather) gated = op.gather(gated);
  if (op.out.cols == 0) return;
  std::vector<LinearOp> ops;
  plan_projection(picks, &Expert::down, results, ops);
  linear(gated, ops);
  mix_rows(results, places, weights, op.out);
}

}  // namespace graft
