#include <array>
#include <limits>
#include <utility>

#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/packed_weight.h"
#include "backend/forwarding_backend.h"
#include "base/process_limits.h"
#include "engine/loading/adapter_loading.h"
#include "engine/loading/loaded_model.h"
#include "engine/options.h"
#include "graft/inspect.h"

namespace graft {
namespace {

// Replaces a weight by its size and the cost of multiplying one token by it.
class CountedWeight final : public Weight {
 public:
  CountedWeight(const Weight& weight, bool has_bf16_dot)
      : Weight(weight.rows(), weight.cols()),
        size_bytes_(weight.size_bytes()),
        multiply_adds_(static_cast<double>(product(rows(), cols()))) {
    const auto* packed = dynamic_cast<const cpu::PackedWeight*>(&weight);
    if (packed == nullptr) return;
    const cpu::PanelMatrix& matrix = packed->matrix();
    if (packed->takes_int8) {
      const bool is_narrow =
          matrix.encoding == cpu::Encoding::kInt4 || matrix.integer_table.is_narrow;
      kind_ = is_narrow ? &TokenWork::int4 : &TokenWork::int8;
    } else if (matrix.encoding == cpu::Encoding::kInt16 ||
               (has_bf16_dot && matrix.encoding == cpu::Encoding::kBf16)) {
      multiply_adds_ /= 2;  // a lane takes two at a time
    }
  }

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }

  void add_to(TokenWork& work, double TokenWork::*bytes) const {
    work.*kind_ += multiply_adds_;
    work.*bytes += static_cast<double>(size_bytes_);
  }

 private:
  std::size_t size_bytes_;
  double multiply_adds_;
  double TokenWork::*kind_ = &TokenWork::float32;
};

class CountedBlock final : public KvStore {
 public:
  explicit CountedBlock(std::size_t size_bytes) : size_bytes_(size_bytes) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  void copy_block(BlockId /*from*/, BlockId /*to*/) override {}

 private:
  std::size_t size_bytes_;
};

struct CountedBank final : ExpertBank {
  explicit CountedBank(std::vector<Expert> all) : experts(std::move(all)) {}
  [[nodiscard]] std::size_t size_bytes() const override { return 0; }

  std::vector<Expert> experts;
};

// Wraps a backend to count the work of one-token steps. Counted ops do not write their outputs.
class CountingBackend final : public ForwardingBackend {
 public:
  CountingBackend(std::unique_ptr<Backend> real, bool has_bf16_dot)
      : ForwardingBackend(std::move(real)), has_bf16_dot_(has_bf16_dot) {}

  TokenWork take_work() { return std::exchange(work_, {}); }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    return std::make_unique<CountedWeight>(*inner().make_weight(weight, use), has_bf16_dot_);
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int /*num_blocks*/) const override {
    return std::make_unique<CountedBlock>(kv_block_bytes(layout));
  }

  [[nodiscard]] std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const override {
    return std::make_unique<CountedBank>(std::move(experts));
  }

  void linear(Tensor /*x*/, std::span<const LinearOp> ops) override {
    for (const LinearOp& op : ops) {
      count(op.weight, &TokenWork::weight_bytes);
      for (const LinearSegment& segment : op.segments) count_lora(segment);
    }
  }

  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor /*gate*/, Tensor /*up*/,
                    Activation /*activation*/) override {
    linear(x, ops);
  }

  // Assumes that the token is routed to the first num_picks experts.
  void experts(const ExpertsOp& op) override {
    for (const ExpertSegment& segment : op.segments) {
      const std::span all = static_cast<const CountedBank&>(*segment.bank).experts;
      for (const Expert& expert : all.first(op.router.num_picks)) {
        for (const Projection& projection : {expert.gate, expert.up, expert.down}) {
          count(projection.weight, &TokenWork::expert_bytes);
          count_lora(projection.terms);
        }
      }
    }
  }

  void attention(const AttentionOp& op, KvStore& store) override {
    if (op.out.rows == 0) return;
    AttentionWork& layers = work_of(op.attention_window);
    layers.multiply_adds += op.q.cols + op.out.cols;  // with the key, and with the value
    layers.cache_bytes += static_cast<double>(store.size_bytes()) / kBlockSize;
  }

  void whole_attention(const WholeAttentionOp& op) override {
    const auto window = op.reach ? std::optional(2 * *op.reach + 1) : std::nullopt;
    work_of({window}).multiply_adds += op.q.cols + op.out.cols;
  }

  void delta_rule(const DeltaOp& op, StateStore& /*store*/) override {
    work_.float32 += 3.0 * op.shape.state_size();  // to recall, to update and to read out
    work_.state_bytes += static_cast<double>(product(op.shape.state_size(), sizeof(float)));
  }

  void selective_scan(const ScanOp& op, StateStore& /*store*/) override {
    work_.float32 += 3.0 * op.shape.state_size();  // to decay, to update and to read out
    work_.state_bytes += static_cast<double>(product(op.shape.state_size(), sizeof(float)));
  }

 private:
  AttentionWork& work_of(const AttentionWindow& window) {
    for (AttentionWork& each : work_.attention) {
      if (AttentionWindow{each.window, each.chunk} == window) return each;
    }
    return work_.attention.emplace_back(AttentionWork{window.window, window.chunk});
  }

  void count(const Weight* weight, double TokenWork::*bytes) {
    if (weight != nullptr) static_cast<const CountedWeight*>(weight)->add_to(work_, bytes);
  }

  void count_lora(const LinearSegment& segment) {
    count(segment.lora_a, &TokenWork::adapter_bytes);
    count(segment.lora_b, &TokenWork::adapter_bytes);
  }

  bool has_bf16_dot_;
  TokenWork work_;
};

TokenWork follow_token(const LoadedModel& loaded, const LoraAdapter* adapter, bool is_sampled) {
  auto& backend = static_cast<CountingBackend&>(loaded.backend());
  KvCache cache = loaded.make_cache_for_one(1, 1);
  const std::array<BlockId, 1> blocks{};

  Step step{.rows = {&backend}, .tokens = {0}, .positions = {Position{}}, .cache = &cache};
  step.sequences.assign(loaded.cache_plan().costs(backend).groups.size(), {{0, 1, 0, blocks}});
  step.states = {{0, 1}};
  step.inputs = {{0, 1}};
  step.token_types = {0};
  step.output_rows = step.rows;
  step.rows.append(1, adapter);
  if (is_sampled) {
    step.output_rows = step.rows;
    step.output_indexes = {0};
  }
  const auto run = [&] {
    const Arena::Scope memory(backend.arena());
    const Tensor hidden = loaded.model().forward(step);
    if (!is_sampled || loaded.modules().head().is_absent()) return;
    static_cast<void>(loaded.model().logits(step.output_rows, hidden));
  };
  if (loaded.gpu()) {
    backend.reserve_arena(run);  // a dry run, so that no kernel reads what was never written
  } else {
    run();
  }
  return backend.take_work();
}

ModelWork count_device_work(const EngineOptions& options,
                            const std::vector<std::filesystem::path>& adapters) {
  ThreadPool pool(num_threads_of(options, probe_process_limits()));
  const bool has_bf16_dot =
      cpu::choose_kernels(options.instruction_set, options.bf16_rounding).has_bf16_dot;
  const auto wrap = [&](std::unique_ptr<Backend> real) {
    return std::make_unique<CountingBackend>(std::move(real), has_bf16_dot);
  };
  const LoadedModel loaded(options, pool, std::numeric_limits<std::size_t>::max(),
                           {.wrap_backend = wrap});

  ModelWork work;
  for (const Module& module : loaded.modules().all()) {
    if (module.num_experts == 0) continue;
    work.all_expert_bytes += static_cast<double>(module.weight->size_bytes());
  }
  const auto follow = [&](const LoraAdapter* adapter) {
    work.unsampled.push_back(follow_token(loaded, adapter, false));
    work.sampled.push_back(follow_token(loaded, adapter, true));
  };
  follow(nullptr);
  for (const std::filesystem::path& folder : adapters) {
    follow(load_adapter_for(options, loaded.modules(), folder).get());
  }
  return work;
}

}  // namespace

ModelWork count_work(const EngineOptions& options,
                     const std::vector<std::filesystem::path>& adapters) {
  check_options(options);
  ModelWork work;
  start_on_best_device(
      options, [&](const EngineOptions& settled) { work = count_device_work(settled, adapters); });
  return work;
}

}  // namespace graft
