#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <utility>

#include "backend/cpu/instruction_sets.h"
#include "backend/cpu/packed_weight.h"
#include "backend/host/host_backend.h"
#include "base/process_limits.h"
#include "engine/loaded_model.h"
#include "engine/options.h"
#include "graft/inspect.h"
#include "lora/load_adapter.h"

namespace graft {
namespace {

// What is kept of a weight: its size, and what one token's product with it takes.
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
    } else if (has_bf16_dot && matrix.encoding == cpu::Encoding::kBf16) {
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

// Stands in for a HostBackend in steps of one token. The ops that it counts give zeros.
class CountingBackend final : public HostBackend {
 public:
  CountingBackend(std::unique_ptr<Backend> real, bool has_bf16_dot)
      : HostBackend(static_cast<const HostBackend*>(real.get())),
        real_(std::move(real)),
        has_bf16_dot_(has_bf16_dot) {}

  void add_expert(const Weight* weight) { experts_.insert(weight); }
  TokenWork take_work() { return std::exchange(work_, {}); }

  [[nodiscard]] std::string_view name() const override { return real_->name(); }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    return std::make_unique<CountedWeight>(*real_->make_weight(weight, use), has_bf16_dot_);
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int /*num_blocks*/) const override {
    return std::make_unique<CountedBlock>(kv_block_bytes(layout));
  }

  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return real_->kv_block_bytes(layout);
  }

  void linear(Tensor /*x*/, std::span<const LinearOp> ops) override {
    for (const LinearOp& op : ops) {
      count(op.weight,
            experts_.contains(op.weight) ? &TokenWork::expert_bytes : &TokenWork::weight_bytes);
      for (const LinearSegment& segment : op.segments) {
        count(segment.lora_a, &TokenWork::adapter_bytes);
        count(segment.lora_b, &TokenWork::adapter_bytes);
      }
      clear(op.out);
    }
  }

  void attention(const AttentionOp& op, KvStore& store) override {
    if (op.out.rows == 0) return;
    auto layers = std::ranges::find_if(work_.attention, [&](const AttentionWork& each) {
      return Reach{each.window, each.chunk} == op.reach;
    });
    if (layers == work_.attention.end()) {
      layers = work_.attention.insert(layers, {op.reach.window, op.reach.chunk});
    }
    layers->multiply_adds += 2 * op.q.cols;  // with the key, and with the value
    layers->cache_bytes += static_cast<double>(store.size_bytes()) / kBlockSize;
    clear(op.out);
  }

  void delta_rule(const DeltaOp& op, StateStore& /*store*/) override {
    work_.float32 += 3.0 * op.shape.state_size();  // to recall, to update and to read out
    work_.state_bytes += static_cast<double>(product(op.shape.state_size(), sizeof(float)));
    clear(op.out);
  }

  void rms_norm(Tensor /*x*/, const Vector& /*weight*/, float /*eps*/, Tensor out) override {
    clear(out);
  }
  void activate(Tensor /*x*/, Activation /*activation*/, Tensor /*multiplier*/) override {}

 private:
  static void clear(Tensor x) { std::fill(x.data, x.row(x.rows), 0.0F); }

  void count(const Weight* weight, double TokenWork::*bytes) {
    if (weight != nullptr) static_cast<const CountedWeight*>(weight)->add_to(work_, bytes);
  }

  std::unique_ptr<Backend> real_;
  bool has_bf16_dot_;
  std::set<const Weight*> experts_;
  TokenWork work_;
};

TokenWork follow_token(const LoadedModel& loaded, const LoraAdapter* adapter, bool is_sampled) {
  auto& backend = static_cast<CountingBackend&>(loaded.backend());
  CacheSize size{.num_slots = 1, .max_chunk_tokens = 1};
  for (const CacheCosts::Group& group : loaded.cache_plan().costs(backend).groups) {
    size.groups.push_back({group.reach, 1});
  }
  KvCache cache(loaded.cache_plan(), backend, size);
  const std::array<BlockId, 1> blocks{};

  Step step{.rows = {&backend}, .tokens = {0}, .positions = {Position{}}, .cache = &cache};
  step.sequences.assign(size.groups.size(), {{0, 1, 0, blocks}});
  step.states = {{0, 1}};
  step.wanted = step.rows;
  step.rows.append(1, adapter);
  if (is_sampled) {
    step.wanted = step.rows;
    step.wanted_indexes = {0};
  }
  const Arena::Scope memory(backend.arena());
  const Tensor hidden = loaded.model().forward(step);
  if (is_sampled) static_cast<void>(loaded.model().logits(step.wanted, hidden));
  return backend.take_work();
}

}  // namespace

ModelWork count_work(const EngineOptions& options,
                     const std::vector<std::filesystem::path>& adapters) {
  check_options(options);
  ThreadPool pool(options.num_threads.value_or(probe_process_limits().num_compute_threads()));
  const bool has_bf16_dot = cpu::choose_kernels(options.instruction_set).has_bf16_dot;
  const auto wrap = [&](std::unique_ptr<Backend> real) {
    return std::make_unique<CountingBackend>(std::move(real), has_bf16_dot);
  };
  const LoadedModel loaded(options, pool, std::numeric_limits<std::size_t>::max(),
                           {.wrap_backend = wrap});

  ModelWork work;
  for (const Module& module : loaded.modules().all()) {
    if (module.num_experts == 0) continue;
    static_cast<CountingBackend&>(loaded.backend()).add_expert(module.weight.get());
    work.all_expert_bytes += static_cast<double>(module.weight->size_bytes());
  }
  const auto follow = [&](const LoraAdapter* adapter) {
    work.unsampled.push_back(follow_token(loaded, adapter, false));
    work.sampled.push_back(follow_token(loaded, adapter, true));
  };
  follow(nullptr);
  for (const std::filesystem::path& folder : adapters) {
    const auto adapter = load_adapter(folder, loaded.modules(), options.max_lora_rank, nullptr,
                                      options.expert_lora_layout);
    follow(adapter.get());
  }
  return work;
}

}  // namespace graft
