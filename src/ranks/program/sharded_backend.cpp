#include "ranks/program/sharded_backend.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/forwarding_backend.h"
#include "backend/host/host_backend.h"
#include "backend/latent_attention.h"
#include "quant/canonical.h"
#include "ranks/program/shares.h"

namespace graft {
namespace {

struct ShardedWeight final : Weight {
  using Weight::Weight;
  [[nodiscard]] std::size_t size_bytes() const override { return own ? own->size_bytes() : 0; }

  std::unique_ptr<Weight> own;  // null if none of the weight's output rows is this rank's
};

const Weight* own_part(const Weight* weight) {
  return weight == nullptr ? nullptr : static_cast<const ShardedWeight*>(weight)->own.get();
}

struct ShardedBank final : ExpertBank {
  [[nodiscard]] std::size_t size_bytes() const override { return own->size_bytes(); }

  int intermediate_size = 0;
  std::unique_ptr<ExpertBank> own;
};

struct ShardedKvStore final : KvStore {
  [[nodiscard]] std::size_t size_bytes() const override { return own->size_bytes(); }
  void copy_block(BlockId from, BlockId to) override { own->copy_block(from, to); }

  int num_kv_heads = 0;
  int head_dim = 0;
  std::unique_ptr<KvStore> own;
};

// A tensor of which each rank computes some columns.
struct Split {
  Tensor whole;
  std::vector<Share> columns;  // for each rank
};

// The buffer of one gather: a row for each rank, with its columns of each tensor in turn.
class Gather {
 public:
  Gather(std::vector<Split> splits, const Peers& peers, Backend& local)
      : splits_(std::move(splits)), rank_(peers.rank()) {
    constexpr int kAlignment = 16;  // floats, so that kernels may store whole vectors
    for (int rank = 0; rank < peers.size(); ++rank) {
      std::size_t count = 0;
      for (const Split& split : splits_) {
        offsets_.push_back(count);
        count += product(split.whole.rows, split.columns[rank].count);
      }
      counts_.push_back(as_message_count(count));
    }
    const auto widest = round_up<std::size_t>(std::ranges::max(counts_), kAlignment);
    parts_ = local.allocate(peers.size(), as_message_count(widest));
  }

  // Where this rank computes its columns of a tensor.
  [[nodiscard]] Tensor own(std::size_t index = 0) const { return part(index, rank_); }

  void exchange(Collective& collective) const { collective.all_gather(parts_, counts_); }

  // Fills the whole tensors.
  void place(Backend& local) const {
    for (int rank = 0; rank < parts_.rows; ++rank) {
      for (std::size_t index = 0; index < splits_.size(); ++index) {
        const Share& columns = splits_[index].columns[rank];
        if (columns.count == 0) continue;
        local.place_columns(part(index, rank), columns.first, splits_[index].whole);
      }
    }
  }

 private:
  [[nodiscard]] Tensor part(std::size_t index, int rank) const {
    const Split& split = splits_[index];
    return {parts_.row(rank) + offsets_[rank * splits_.size() + index], split.whole.rows,
            split.columns[rank].count};
  }

  std::vector<Split> splits_;
  int rank_;
  std::vector<int> counts_;
  std::vector<std::size_t> offsets_;
  Tensor parts_;
};

class ShardedBackend final : public ForwardingBackend {
 public:
  ShardedBackend(std::unique_ptr<Backend> local, Collective& collective)
      : ForwardingBackend(std::move(local)),
        collective_(collective),
        rank_(collective.peers().rank()),
        num_ranks_(collective.peers().size()) {
    collective.attach(inner());
  }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    auto sharded = std::make_unique<ShardedWeight>(weight.rows, weight.cols);
    // LoRA's A is replicated: it is small, and each rank's rows of B need all of its outputs.
    const Share share = use == WeightUse::kAdapterA
                            ? Share{0, weight.rows}
                            : share_of_outputs(weight.rows, rank_, num_ranks_);
    if (share.count > 0) {
      sharded->own = inner().make_weight(rows_of(weight, share.first, share.count), use);
    }
    return sharded;
  }

  [[nodiscard]] std::unique_ptr<Weight> make_split_weight(const CanonicalWeight& weight,
                                                          const LatentShape& shape,
                                                          WeightUse use) const override {
    const Share heads = part_of(shape.num_heads, rank_, num_ranks_);
    return std::make_unique<SplitWeight>(inner(), weight, shape, use, heads.first, heads.count);
  }

  [[nodiscard]] std::unique_ptr<ExpertBank> make_expert_bank(
      std::vector<Expert> experts) const override {
    auto bank = std::make_unique<ShardedBank>();
    bank->intermediate_size = experts.front().gate.weight->rows();
    for (Expert& expert : experts) {
      for (Projection* each : {&expert.gate, &expert.up, &expert.down}) {
        const Weight* own = own_part(each->weight);
        *each =
            own == nullptr ? Projection() : Projection{own, own_terms(each->terms, *each->weight)};
      }
    }
    bank->own = inner().make_expert_bank(std::move(experts));
    return bank;
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override {
    auto store = std::make_unique<ShardedKvStore>();
    store->num_kv_heads = layout.num_kv_heads;
    store->head_dim = layout.head_dim;
    store->own = inner().make_kv_store(own_layout(layout), num_blocks);
    return store;
  }

  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return inner().kv_block_bytes(own_layout(layout));
  }

  std::size_t reserve_arena(const std::function<void()>& step) override {
    is_dry_run_ = true;
    try {
      const std::size_t size_bytes = inner().reserve_arena(step);
      is_dry_run_ = false;
      return size_bytes;
    } catch (...) {
      is_dry_run_ = false;
      throw;
    }
  }

  void linear(Tensor x, std::span<const LinearOp> ops) override {
    const Arena::Scope scope(arena());
    std::vector<Split> splits;
    for (const LinearOp& op : ops) splits.push_back(split_outputs(op.out));
    const Gather gather = begin_gather(std::move(splits));
    const auto own = own_ops(ops, [&](std::size_t index) { return gather.own(index); });
    if (!own.empty()) inner().linear(x, own);
    finish(gather);
  }

  // A rank has the same columns of `gate` and `up`, so only the gated product is gathered.
  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override {
    const Arena::Scope scope(arena());
    const Gather gather = begin_gather({split_outputs(gate)});
    const Tensor own_gate = gather.own();
    const Tensor own_up = allocate(up.rows, own_gate.cols);
    const auto own = own_ops(ops, [&](std::size_t index) {
      const Tensor out = ops[index].out;
      const bool is_gate = holds(gate, out);
      const auto first = static_cast<int>((out.data - (is_gate ? gate : up).data) / out.cols);
      return (is_gate ? own_gate : own_up).slice(first, first + out.rows);
    });
    if (!own.empty()) inner().gated_linear(x, own, own_gate, own_up, activation);
    finish(gather);
  }

  // Every rank routes alike, since all have the same logits.
  void experts(const ExpertsOp& op) override {
    const Arena::Scope scope(arena());
    std::vector<ExpertSegment> segments(op.segments.begin(), op.segments.end());
    int intermediate_size = 0;
    for (ExpertSegment& segment : segments) {
      const auto& bank = static_cast<const ShardedBank&>(*segment.bank);
      intermediate_size = bank.intermediate_size;
      segment.bank = bank.own.get();
    }
    const auto gather_gated = [&](Tensor share) {
      const Tensor whole = allocate(share.rows, intermediate_size);
      const Arena::Scope buffer(arena());
      const Gather gather = begin_gather({split_outputs(whole)});
      if (share.cols > 0) copy_columns(share, 0, gather.own());
      finish(gather);
      return whole;
    };
    const Gather gather = begin_gather({split_outputs(op.out)});
    inner().experts({op.x, op.logits, gather.own(), op.router, op.gating, segments, gather_gated});
    finish(gather);
  }

  void attention(const AttentionOp& op, KvStore& kv_store) override {
    auto& store = static_cast<ShardedKvStore&>(kv_store);
    const Share heads =
        share_of_query_heads(op.q.cols / store.head_dim, store.num_kv_heads, rank_, num_ranks_);
    attend_by_heads(op, store.num_kv_heads, store.head_dim, [&](AttentionOp own) {
      own.sinks = columns(op.sinks, heads);
      inner().attention(own, *store.own);
    });
  }

  // Every rank caches all of the latents, and attends with some of the heads.
  void latent_attention(const LatentAttentionOp& op, KvStore& store) override {
    const Arena::Scope scope(arena());
    const Gather gather = begin_gather({split(op.out, [&](int rank) {
      return part_of(op.shape.num_heads, rank, num_ranks_) * op.shape.value_dim;
    })});
    LatentAttentionOp own = op;
    own.out = gather.own();
    if (own.out.cols > 0) attend_to_latents(inner(), own, *static_cast<ShardedKvStore&>(store).own);
    finish(gather);
  }

  void whole_attention(const WholeAttentionOp& op) override {
    const int num_kv_heads = op.k.cols / op.head_dim;
    const Share heads =
        share_of_query_heads(op.q.cols / op.head_dim, num_kv_heads, rank_, num_ranks_);
    attend_by_heads(op, num_kv_heads, op.head_dim, [&](WholeAttentionOp own) {
      if (op.distance_bias.rows > 0) {
        own.distance_bias = op.distance_bias.slice(heads.first, heads.first + heads.count);
      }
      inner().whole_attention(own);
    });
  }

  // A slot of the store has room for all heads, and holds only this rank's.
  void delta_rule(const DeltaOp& op, StateStore& store) override {
    const Arena::Scope scope(arena());
    const DeltaShape& shape = op.shape;
    const int group = shape.num_value_heads / shape.num_key_heads;
    const auto heads_of = [&](int rank) { return part_of(shape.num_key_heads, rank, num_ranks_); };
    const Gather gather = begin_gather(
        {split(op.out, [&](int rank) { return heads_of(rank) * group * shape.value_dim; })});
    if (const Share heads = heads_of(rank_); heads.count > 0) {
      const Share gates = heads * group;
      const Share q = heads * shape.key_dim;
      const Share v = gates * shape.value_dim;
      DeltaOp own = op;
      own.shape = {heads.count, gates.count, shape.key_dim, shape.value_dim};
      own.qkv = allocate(op.qkv.rows, own.shape.qkv_size());
      place_columns(columns(op.qkv, q), 0, own.qkv);
      place_columns(columns(op.qkv, {shape.key_size() + q.first, q.count}), q.count, own.qkv);
      place_columns(columns(op.qkv, {2 * shape.key_size() + v.first, v.count}), 2 * q.count,
                    own.qkv);
      own.a = columns(op.a, gates);
      own.b = columns(op.b, gates);
      own.out = gather.own();
      own.first_head += gates.first;
      inner().delta_rule(own, store);
    }
    finish(gather);
  }

  void selective_scan(const ScanOp& op, StateStore& store) override {
    const Arena::Scope scope(arena());
    const auto heads_of = [&](int rank) { return part_of(op.shape.num_heads, rank, num_ranks_); };
    const Gather gather =
        begin_gather({split(op.out, [&](int rank) { return heads_of(rank) * op.shape.head_dim; })});
    ScanOp own = op;
    own.out = gather.own();
    own.first_head = heads_of(rank_).first;
    if (own.out.cols > 0) inner().selective_scan(own, store);
    finish(gather);
  }

 private:
  [[nodiscard]] KvLayout own_layout(KvLayout layout) const {
    const Share heads = share_of_kv_heads(layout.num_kv_heads, rank_, num_ranks_);
    for (std::vector<float>* scales : {&layout.key_scales, &layout.value_scales}) {
      if (scales->size() <= 1) continue;
      scales->erase(scales->begin(), scales->begin() + heads.first);
      scales->resize(heads.count);
    }
    layout.num_kv_heads = heads.count;
    return layout;
  }

  // Gains and biases stay whole on every rank.
  [[nodiscard]] LinearSegment own_terms(LinearSegment terms, const Weight& weight) const {
    terms.lora_a = own_part(terms.lora_a);
    terms.lora_b = own_part(terms.lora_b);
    terms.first_output += share_of_outputs(weight.rows(), rank_, num_ranks_).first;
    return terms;
  }

  // The ops that compute this rank's columns of each op into out_of(its index).
  template <class OutOf>
  std::vector<LinearOp> own_ops(std::span<const LinearOp> ops, const OutOf& out_of) const {
    std::vector<LinearOp> own;
    for (std::size_t i = 0; i < ops.size(); ++i) {
      const LinearOp& op = ops[i];
      if (own_part(op.weight) == nullptr) continue;
      own.push_back({own_part(op.weight), out_of(i), op.segments, op.first_row});
      for (LinearSegment& segment : own.back().segments) segment = own_terms(segment, *op.weight);
    }
    return own;
  }

  // Calls attend() with a copy of `op` that has only this rank's heads, and gathers the results.
  template <class Op, class Attend>
  void attend_by_heads(const Op& op, int num_kv_heads, int head_dim, const Attend& attend) {
    const Arena::Scope scope(arena());
    const auto queries_of = [&](int rank) {
      return share_of_query_heads(op.q.cols / head_dim, num_kv_heads, rank, num_ranks_) * head_dim;
    };
    const Gather gather = begin_gather({split(op.out, queries_of)});
    // A rank that has none of the queries never reads the keys, so it does not store them.
    if (gather.own().cols > 0 || op.q.cols == 0) {
      const Share keys = share_of_kv_heads(num_kv_heads, rank_, num_ranks_) * head_dim;
      Op own = op;
      own.q = columns(op.q, queries_of(rank_));
      own.k = columns(op.k, keys);
      own.v = columns(op.v, keys);
      own.out = gather.own();
      attend(own);
    }
    finish(gather);
  }

  template <class ShareOf>
  [[nodiscard]] Split split(Tensor whole, const ShareOf& share_of) const {
    Split made{whole};
    for (int rank = 0; rank < num_ranks_; ++rank) made.columns.push_back(share_of(rank));
    return made;
  }

  [[nodiscard]] Split split_outputs(Tensor whole) const {
    return split(whole, [&](int rank) { return share_of_outputs(whole.cols, rank, num_ranks_); });
  }

  // A new tensor with some columns of x.
  Tensor columns(Tensor x, Share share) {
    const Tensor out = allocate(x.rows, share.count);
    if (out.rows > 0 && out.cols > 0) copy_columns(x, share.first, out);
    return out;
  }

  Gather begin_gather(std::vector<Split> splits) {
    return {std::move(splits), collective_.peers(), inner()};
  }

  void finish(const Gather& gather) {
    if (!is_dry_run_) gather.exchange(collective_);
    gather.place(inner());
  }

  Collective& collective_;
  int rank_;
  int num_ranks_;
  bool is_dry_run_ = false;  // ranks do their dry runs independently, so nothing is gathered
};

}  // namespace

std::unique_ptr<Backend> make_sharded_backend(std::unique_ptr<Backend> local,
                                              Collective& collective) {
  return std::make_unique<ShardedBackend>(std::move(local), collective);
}

}  // namespace graft
