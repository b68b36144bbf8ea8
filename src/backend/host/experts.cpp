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

// One row's choice of one expert. `index` counts through the picks of all rows.
struct Pick {
  int index = 0;
  const Expert* expert = nullptr;
};

// The ops that apply one projection to the picks, which are the rows of `out`.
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
    pick_experts({op.logits.row(row), product(op.logits.cols)}, op.router.score,
                 std::span(chosen).subspan(product(row, per_row), per_row),
                 std::span(weights).subspan(product(row, per_row), per_row));
  });
  std::vector<Pick> picks;
  for (const ExpertSegment& segment : op.segments) {
    const auto& bank = static_cast<const HostExpertBank&>(*segment.bank);
    for (int i = segment.begin * per_row; i < segment.end * per_row; ++i) {
      picks.push_back({i, &bank.experts[chosen[i]]});
      if (segment.expert_scales) weights[i] *= values_of(*segment.expert_scales)[chosen[i]];
    }
  }
  std::ranges::stable_sort(picks, {}, [&](const Pick& pick) { return chosen[pick.index]; });

  std::vector<int> sources(num_picks);  // for each grouped row, its row of x
  std::vector<int> places(num_picks);   // for each pick, its grouped row
  std::vector<float> input_weights(num_picks, 1.0F);
  for (int row = 0; row < num_picks; ++row) {
    const int index = picks[row].index;
    sources[row] = index / per_row;
    places[index] = row;
    if (op.router.weighs_inputs) std::swap(input_weights[row], weights[index]);
  }

  const Tensor grouped = allocate(num_picks, op.x.cols);
  const Tensor gate = allocate(num_picks, picks.front().expert->gate.weight->rows());
  const Tensor up = allocate(num_picks, gate.cols);
  std::vector<LinearOp> widen;
  std::vector<LinearOp> narrow;
  plan_projection(picks, &Expert::gate, gate, widen);
  plan_projection(picks, &Expert::up, up, widen);
  plan_projection(picks, &Expert::down, grouped, narrow);
  mix_rows(op.x, sources, input_weights, grouped);
  gated_linear(grouped, widen, gate, up, op.gating.activation);
  linear(gate, narrow);
  mix_rows(grouped, places, weights, op.out);
}

}  // namespace graft
