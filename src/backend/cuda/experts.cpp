// An MoE layer has the same sequence of launches for any routing and any number of adapters:
//
//   route and sort | feed, A x, gate and up | gating | feed, A x, down | sum
//
// kernels/experts.h describes the order of the picks and their tiles.

#include "backend/cuda/kernels/experts.h"

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "backend/cuda/matmul.h"
#include "backend/cuda/rows.h"

namespace graft::cuda {
namespace {

// What the host needs to size the launches of one stage: either gate and up, or down.
struct ExpertStage {
  void include(const ExpertStage& other) {
    bounds.include(other.bounds);
    has_column_orders |= other.has_column_orders;
    has_two_orders |= other.has_two_orders;
  }

  // Whether the matmul reads float32 inputs; see MatmulProblem::x.
  [[nodiscard]] bool reads_floats() const {
    return bounds.plain.max_rows > 0 || (has_column_orders && bounds.fragments.max_rank > 0);
  }

  MatmulBounds bounds;
  bool has_column_orders = false;
  bool has_two_orders = false;  // whether some expert's gate and up differ in column order
};

struct DeviceExpertBank final : ExpertBank {
  [[nodiscard]] std::size_t size_bytes() const override { return matrices.size_bytes(); }

  DeviceBuffer matrices;  // ExpertMatrix [experts, kMatricesPerExpert]
  Digest weights;         // a digest of the base weights' addresses
  ExpertStage widening;
  ExpertStage narrowing;
  int gated_cols = 0;
  bool has_up = false;
};

const DeviceExpertBank& bank_of(const ExpertSegment& segment) {
  return static_cast<const DeviceExpertBank&>(*segment.bank);
}

// One call of the op. It allocates from the arena, under the caller's scope.
class ExpertsRun {
 public:
  ExpertsRun(CudaBackend& backend, const ExpertsOp& op)
      : backend_(backend),
        stream_(backend.stream()),
        op_(op),
        num_picks_(op.x.rows * op.router.num_picks) {
    for (const ExpertSegment& segment : op.segments) {
      const DeviceExpertBank& bank = bank_of(segment);
      segments_.push_back({bank.matrices.as<ExpertMatrix>(), values_of(segment.expert_scales),
                           values_of(segment.selection_bias), segment.end, segment.end});
      widening_.include(bank.widening);
      narrowing_.include(bank.narrowing);
    }
    int num_runs = 1;
    for (std::size_t i = segments_.size() - 1; i > 0; --i) {
      if (bank_of(op.segments[i - 1]).weights == bank_of(op.segments[i]).weights) {
        segments_[i - 1].run_end = segments_[i].run_end;
      } else {
        ++num_runs;
      }
    }
    const int num_experts = op.logits.cols;
    const int tile_tokens = choose_tile_tokens();
    // In each run of segments, each expert may have one partial tile.
    const int max_partial_tiles = std::min(num_picks_, num_runs * num_experts);
    max_tiles_ = max_partial_tiles + (num_picks_ - max_partial_tiles) / tile_tokens;
    routing_ = {
        .segments = stream_.put(segments_),
        .num_segments = static_cast<int>(segments_.size()),
        .num_rows = op.x.rows,
        .num_experts = num_experts,
        .picks_per_row = op.router.num_picks,
        .tile_tokens = tile_tokens,
        .experts = allocate<int>(num_picks_),
        .chunks = allocate<ChunkPicks>(product(ceil_div(op.x.rows, kRowsPerChunk), num_experts)),
        .starts = allocate<ExpertStart>(num_experts + 1)};
    places_ = allocate<int>(num_picks_);
  }

  void run() {
    auto* weights = allocate<float>(num_picks_);
    float* ones = op_.router.weighs_inputs ? allocate<float>(num_picks_) : nullptr;
    route(weights, ones);
    // One buffer holds the sorted inputs and later the down projection's outputs.
    float* sorted = backend_.allocate(num_picks_, std::max(op_.x.cols, op_.out.cols)).data;
    Tensor gated = widen(op_.router.weighs_inputs ? weights : nullptr, sorted);
    if (op_.gather) {
      gated = op_.gather(gated);
      routing_.segments = stream_.put(segments_);  // gather may have submitted the stream's table
    }
    if (op_.out.cols == 0) return;
    multiply(narrowing_, {.first_matrix = 2,
                          .num_matrices = 1,
                          .x = gated.data,
                          .cols = gated.cols,
                          .floats = gated.data,
                          .out = {sorted}});
    mix_device_rows(stream_, {sorted, num_picks_, op_.out.cols}, places_,
                    op_.router.weighs_inputs ? ones : weights, op_.router.num_picks, op_.out);
  }

 private:
  template <class T>
  T* allocate(std::size_t count) {
    return stream_.arena().allocate<T>(count);
  }

  // About twice the mean number of picks per expert, so that most experts' weights are read once
  // and a tile is not mostly padding.
  [[nodiscard]] int choose_tile_tokens() const {
    const auto twice_mean = static_cast<unsigned>(ceil_div(2 * num_picks_, op_.logits.cols));
    const int by_load = std::clamp(static_cast<int>(std::bit_ceil(twice_mean)), 16, 128);
    return std::clamp(stream_.tuning.tile_tokens.value_or(by_load), 1, op_.x.rows);
  }

  void route(float* weights, float* ones) {
    constexpr int kSharedWords = 11 << 10;  // 44 KiB, which needs no opt-in to more shared memory
    constexpr int kLanes = 32;
    const RouterSpec& router = op_.router;
    const RouteArgs args{
        .routing = routing_,
        .logits = op_.logits.data,
        .weights = weights,
        .ones = ones,
        .counter = stream_.counters(),
        .num_groups = router.num_open_groups < router.num_groups ? router.num_groups : 1,
        .num_open_groups = router.num_open_groups,
        .scale = router.scale,
        .is_sigmoid =
            router.score == RouterScore::kSigmoid || router.score == RouterScore::kSigmoidOfPicked,
        .is_of_picked = router.score == RouterScore::kSoftmaxOfPicked ||
                        router.score == RouterScore::kSigmoidOfPicked};
    // Use a warp per row of a chunk and a thread per expert, as far as shared memory allows.
    const int wanted = std::max(op_.x.rows, ceil_div(routing_.num_experts, kLanes));
    const int fitting = (kSharedWords - routing_.num_experts) / router_words_per_warp(args);
    const int num_warps = std::clamp(std::min(wanted, fitting), 1, kMaxRouterWarps);
    const int num_words = routing_.num_experts + num_warps * router_words_per_warp(args);
    stream_.launch("route_rows",
                   {{ceil_div(op_.x.rows, kRowsPerChunk)}, num_warps * kLanes, 4 * num_words},
                   args);
  }

  // Runs gate, up and the gating, and returns one row per pick, in sorted order. `sorted` is
  // scratch space for the picks' inputs.
  Tensor widen(const float* input_weights, float* sorted) {
    const DeviceExpertBank& any = bank_of(op_.segments.front());
    if (any.gated_cols == 0) return {nullptr, num_picks_, 0};
    const Tensor gate = backend_.allocate(num_picks_, any.gated_cols);
    const Arena::Scope scope(stream_.arena());
    const Tensor up = backend_.allocate(any.has_up ? num_picks_ : 0, gate.cols);
    const bool needs_floats = input_weights != nullptr || widening_.reads_floats();
    multiply(widening_, {.first_matrix = 0,
                         .num_matrices = any.has_up ? 2 : 1,
                         .x = op_.x.data,
                         .cols = op_.x.cols,
                         .input_weights = input_weights,
                         .floats = needs_floats ? sorted : nullptr,
                         .out = {gate.data, up.data}});
    apply_gating(stream_, gate, up, op_.gating);
    return gate;
  }

  // Runs one stage's matmuls. The caller sets the operands in `feed`, and this sets the rest.
  void multiply(const ExpertStage& stage, FeedArgs feed) {
    const Arena::Scope scope(stream_.arena());
    const int num_problems = max_tiles_ * feed.num_matrices;
    const int num_slots = num_picks_ * feed.num_matrices;
    feed.routing = routing_;
    feed.half_cols = stage.bounds.max_packed_cols;
    feed.halves[0] = allocate<std::uint16_t>(product(num_picks_, feed.half_cols));
    feed.halves[1] = stage.has_two_orders
                         ? allocate<std::uint16_t>(product(num_picks_, feed.half_cols))
                         : feed.halves[0];
    feed.half_scales = allocate<float>(num_picks_);
    feed.places = places_;
    feed.problems = allocate<MatmulProblem>(num_problems);
    feed.terms = allocate<MatmulSegment>(num_slots);
    feed.max_tiles = max_tiles_;
    stream_.launch("feed_experts", block_for_each_row(num_picks_, feed.cols), feed);
    const std::array inputs{HalfRows{feed.halves[0], feed.half_scales, feed.half_cols, num_picks_},
                            HalfRows{feed.halves[1], feed.half_scales, feed.half_cols, num_picks_}};
    launch_matmuls(stream_, backend_.path(),
                   {.problems = feed.problems,
                    .num_problems = num_problems,
                    .max_tokens = routing_.tile_tokens,
                    .max_segments = std::min(routing_.num_segments, routing_.tile_tokens),
                    .num_scratch_rows = num_slots,
                    .bounds = stage.bounds,
                    .half_inputs = inputs});
  }

  CudaBackend& backend_;
  Stream& stream_;
  const ExpertsOp& op_;
  int num_picks_;  // of all rows
  std::vector<RoutedSegment> segments_;
  ExpertStage widening_;
  ExpertStage narrowing_;
  int max_tiles_ = 0;
  Routing routing_{};
  int* places_ = nullptr;
};

}  // namespace

std::unique_ptr<ExpertBank> CudaBackend::make_expert_bank(std::vector<Expert> experts) const {
  auto bank = std::make_unique<DeviceExpertBank>();
  std::vector<ExpertMatrix> matrices;
  const auto add = [&](const Projection& projection, ExpertStage& stage) {
    ExpertMatrix& matrix = matrices.emplace_back();
    if (projection.weight == nullptr) return false;
    matrix = {view_of(*projection.weight), segment_of(projection.terms)};
    stage.bounds.include(matrix.weight, matrix.terms.rank);
    stage.has_column_orders |= matrix.weight.order != nullptr;
    bank->weights = bank->weights.with_value(matrix.weight.data);
    return matrix.weight.is_fragments;
  };
  for (const auto& [gate, up, down] : experts) {
    const bool rounds_for_gate = add(gate, bank->widening);
    const bool rounds_for_up = add(up, bank->widening);
    add(down, bank->narrowing);
    if (rounds_for_gate && rounds_for_up && !share_column_order(*gate.weight, *up.weight)) {
      bank->widening.has_two_orders = true;
    }
  }
  bank->gated_cols = matrices.front().weight.rows;
  bank->has_up = experts.front().up.weight != nullptr;
  bank->matrices = device_->upload(matrices);
  return bank;
}

void CudaBackend::experts(const ExpertsOp& op) {
  if (op.x.rows == 0) return;
  const Arena::Scope scope(arena());
  ExpertsRun(*this, op).run();
}

}  // namespace graft::cuda
