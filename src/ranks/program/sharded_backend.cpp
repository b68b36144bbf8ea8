#include "ranks/program/sharded_backend.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "backend/host/host_backend.h"
#include "quant/restate.h"

namespace graft {
namespace {

// Some consecutive outputs or heads. It may be empty.
struct Share {
  int first = 0;
  int count = 0;

  Share operator*(int size) const { return {first * size, count * size}; }
};

// Part `index` of `total` things in `num_parts` nearly equal parts.
Share part_of(int total, int index, int num_parts) {
  const auto bound = [&](int part) {
    return static_cast<int>(ceil_div(product(total, part), num_parts));
  };
  return {bound(index), bound(index + 1) - bound(index)};
}

Share share_of_outputs(int num_outputs, int rank, int num_ranks) {
  constexpr int kUnit = 16;  // kernels compute this many at once
  const Share share = part_of(ceil_div(num_outputs, kUnit), rank, num_ranks) * kUnit;
  const int first = std::min(share.first, num_outputs);
  return {first, std::min(share.count, num_outputs - first)};
}

// Where ranks outnumber the KV heads, several keep the same one, and share out its queries.
Share share_of_kv_heads(int num_kv_heads, int rank, int num_ranks) {
  if (num_kv_heads >= num_ranks) return part_of(num_kv_heads, rank, num_ranks);
  return {rank * num_kv_heads / num_ranks, 1};
}

Share share_of_query_heads(int num_heads, int num_kv_heads, int rank, int num_ranks) {
  const int group = num_heads / num_kv_heads;
  const Share kv = share_of_kv_heads(num_kv_heads, rank, num_ranks);
  if (num_kv_heads >= num_ranks) return kv * group;
  const Share keepers = part_of(num_ranks, kv.first, num_kv_heads);
  const Share queries = part_of(group, rank - keepers.first, keepers.count);
  return {kv.first * group + queries.first, queries.count};
}

struct ShardedWeight final : Weight {
  using Weight::Weight;
  [[nodiscard]] std::size_t size_bytes() const override { return own ? own->size_bytes() : 0; }

  std::unique_ptr<Weight> own;  // null if this rank has no output of it
};

const Weight* own_part(const Weight* weight) {
  return weight == nullptr ? nullptr : static_cast<const ShardedWeight*>(weight)->own.get();
}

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

// The buffer of one gather: for each rank, its columns of each tensor.
class Gather {
 public:
  Gather(std::vector<Split> splits, Peers& peers, Arena& arena)
      : splits_(std::move(splits)), peers_(peers) {
    std::vector<std::size_t> offsets = {0};
    for (int rank = 0; rank < peers.size(); ++rank) {
      const std::size_t first = offsets.back();
      for (const Split& split : splits_) {
        offsets.push_back(offsets.back() + product(split.whole.rows, split.columns[rank].count));
      }
      counts_.push_back(static_cast<int>(offsets.back() - first));
    }
    values_ = arena.allocate<float>(offsets.back());
    offsets_ = std::move(offsets);
  }

  [[nodiscard]] Tensor own(std::size_t index) const { return part(index, peers_.rank()); }

  // Calls place(index, first column, part) for each rank's part of each tensor.
  template <class Place>
  void run(const Place& place) const {
    peers_.all_gather(values_, counts_);
    for (int rank = 0; rank < peers_.size(); ++rank) {
      for (std::size_t index = 0; index < splits_.size(); ++index) {
        const Share& columns = splits_[index].columns[rank];
        if (columns.count > 0) place(index, columns.first, part(index, rank));
      }
    }
  }

 private:
  [[nodiscard]] Tensor part(std::size_t index, int rank) const {
    const Split& split = splits_[index];
    return {values_ + offsets_[rank * splits_.size() + index], split.whole.rows,
            split.columns[rank].count};
  }

  std::vector<Split> splits_;
  Peers& peers_;
  std::vector<int> counts_;
  std::vector<std::size_t> offsets_;
  float* values_ = nullptr;
};

class ShardedBackend final : public HostBackend {
 public:
  ShardedBackend(std::unique_ptr<Backend> local, Peers& peers)
      : HostBackend(static_cast<const HostBackend*>(local.get())),
        local_(std::move(local)),
        peers_(peers) {}

  [[nodiscard]] std::string_view name() const override { return local_->name(); }

  [[nodiscard]] std::unique_ptr<Weight> make_weight(const CanonicalWeight& weight,
                                                    WeightUse use) const override {
    auto sharded = std::make_unique<ShardedWeight>(weight.rows, weight.cols);
    // Each rank's rows of B need all of A's few outputs.
    const Share share = use == WeightUse::kAdapterA
                            ? Share{0, weight.rows}
                            : share_of_outputs(weight.rows, peers_.rank(), peers_.size());
    if (share.count > 0)
      sharded->own = local_->make_weight(rows_of(weight, share.first, share.count), use);
    return sharded;
  }

  [[nodiscard]] std::unique_ptr<KvStore> make_kv_store(const KvLayout& layout,
                                                       int num_blocks) const override {
    auto store = std::make_unique<ShardedKvStore>();
    store->num_kv_heads = layout.num_kv_heads;
    store->head_dim = layout.head_dim;
    store->own = local_->make_kv_store(own_layout(layout), num_blocks);
    return store;
  }

  [[nodiscard]] std::size_t kv_block_bytes(const KvLayout& layout) const override {
    return local_->kv_block_bytes(own_layout(layout));
  }

  void rms_norm(Tensor x, const Vector& weight, float eps, Tensor out) override {
    local_->rms_norm(x, weight, eps, out);
  }

  void activate(Tensor x, Activation activation, Tensor multiplier) override {
    local_->activate(x, activation, multiplier);
  }

  void linear(Tensor x, std::span<const LinearOp> ops) override {
    const Arena::Scope scope(arena());
    std::vector<Split> splits;
    for (const LinearOp& op : ops) splits.push_back(split_outputs(op.out));
    const Gather gather(std::move(splits), peers_, arena());
    own_linear(x, ops, [&](std::size_t index) { return gather.own(index); });
    gather.run(
        [&](std::size_t index, int first, Tensor part) { place(part, first, ops[index].out); });
  }

  // Each rank has the same columns of both, so only their product has to travel.
  void gated_linear(Tensor x, std::span<const LinearOp> ops, Tensor gate, Tensor up,
                    Activation activation) override {
    const Arena::Scope scope(arena());
    const Gather gather({split_outputs(gate)}, peers_, arena());
    const Tensor own_gate = gather.own(0);
    const Tensor own_up = allocate(own_gate.rows, own_gate.cols);
    own_linear(x, ops, [&](std::size_t index) {
      const Tensor out = ops[index].out;
      const bool is_gate = holds(gate, out);
      const auto first = static_cast<int>((out.data - (is_gate ? gate : up).data) / out.cols);
      return (is_gate ? own_gate : own_up).slice(first, first + out.rows);
    });
    if (own_gate.cols > 0) activate(own_gate, activation, own_up);
    gather_into(gather, gate);
  }

  void attention(const AttentionOp& op, KvStore& kv_store) override {
    const Arena::Scope scope(arena());
    auto& store = static_cast<ShardedKvStore&>(kv_store);
    const auto queries_of = [&](int rank) {
      return share_of_query_heads(op.q.cols / store.head_dim, store.num_kv_heads, rank,
                                  peers_.size()) *
             store.head_dim;
    };
    const Gather gather({split(op.out, queries_of)}, peers_, arena());
    if (gather.own(0).cols > 0) {
      const Share keys =
          share_of_kv_heads(store.num_kv_heads, peers_.rank(), peers_.size()) * store.head_dim;
      AttentionOp own = op;
      own.q = columns(op.q, {queries_of(peers_.rank())});
      own.k = columns(op.k, {keys});
      own.v = columns(op.v, {keys});
      own.out = gather.own(0);
      local_->attention(own, *store.own);
    }
    gather_into(gather, op.out);
  }

  void delta_rule(const DeltaOp& op, StateStore& store) override {
    const Arena::Scope scope(arena());
    const DeltaShape& shape = op.shape;
    const int group = shape.num_value_heads / shape.num_key_heads;
    const auto heads_of = [&](int rank) {
      return part_of(shape.num_key_heads, rank, peers_.size());
    };
    const Gather gather(
        {split(op.out, [&](int rank) { return heads_of(rank) * group * shape.value_dim; })}, peers_,
        arena());
    if (const Share heads = heads_of(peers_.rank()); heads.count > 0) {
      const Share gates = heads * group;
      const Share q = heads * shape.key_dim;
      const Share v = gates * shape.value_dim;
      const auto own_values = [&](const Vector* vector) {
        const auto values = values_of(*vector).subspan(gates.first, gates.count);
        return make_vector({values.begin(), values.end()});
      };
      HostBackend::delta_rule({{heads.count, gates.count, shape.key_dim, shape.value_dim},
                               columns(op.qkv, {q,
                                                {shape.key_size() + q.first, q.count},
                                                {2 * shape.key_size() + v.first, v.count}}),
                               columns(op.a, {gates}),
                               columns(op.b, {gates}),
                               own_values(op.a_log).get(),
                               own_values(op.dt_bias).get(),
                               gather.own(0),
                               op.sequences},
                              store);
    }
    gather_into(gather, op.out);
  }

 private:
  [[nodiscard]] KvLayout own_layout(KvLayout layout) const {
    const Share heads = share_of_kv_heads(layout.num_kv_heads, peers_.rank(), peers_.size());
    for (std::vector<float>* scales : {&layout.key_scales, &layout.value_scales}) {
      if (scales->size() <= 1) continue;
      scales->erase(scales->begin(), scales->begin() + heads.first);
      scales->resize(heads.count);
    }
    layout.num_kv_heads = heads.count;
    return layout;
  }

  template <class ShareOf>
  [[nodiscard]] Split split(Tensor whole, const ShareOf& share_of) const {
    Split made{whole};
    for (int rank = 0; rank < peers_.size(); ++rank) made.columns.push_back(share_of(rank));
    return made;
  }

  [[nodiscard]] Split split_outputs(Tensor whole) const {
    return split(whole,
                 [&](int rank) { return share_of_outputs(whole.cols, rank, peers_.size()); });
  }

  // Computes this rank's columns of each op into out_of(its index).
  template <class OutOf>
  void own_linear(Tensor x, std::span<const LinearOp> ops, const OutOf& out_of) {
    std::vector<LinearOp> own_ops;
    for (std::size_t i = 0; i < ops.size(); ++i) {
      if (own_part(ops[i].weight) == nullptr) continue;
      LinearOp& own =
          own_ops.emplace_back(LinearOp{own_part(ops[i].weight), out_of(i), {}, ops[i].first_row});
      for (const LinearSegment& segment : ops[i].segments) {
        own.segments.push_back({segment.begin, segment.end, own_part(segment.lora_a),
                                own_part(segment.lora_b), segment.scale});
      }
    }
    local_->linear(x, own_ops);
    // Gains and biases are whole vectors, of which the local backend would take the first values.
    for (std::size_t i = 0; i < ops.size(); ++i) {
      const Tensor out = out_of(i);
      const int first = share_of_outputs(ops[i].out.cols, peers_.rank(), peers_.size()).first;
      for (const LinearSegment& segment : ops[i].segments) {
        for (int row = segment.begin; row < segment.end; ++row) {
          apply_gain_and_bias(segment, first, {out.row(row), product(out.cols)}, out.row(row));
        }
      }
    }
  }

  // Some columns of x, side by side in a new tensor.
  Tensor columns(Tensor x, std::initializer_list<Share> shares) {
    int width = 0;
    for (const Share& share : shares) width += share.count;
    const Tensor out = allocate(x.rows, width);
    for_each_row(out, [&](int row) {
      float* next = out.row(row);
      for (const Share& share : shares)
        next = std::copy_n(x.row(row) + share.first, share.count, next);
    });
    return out;
  }

  void place(Tensor part, int first_column, Tensor out) {
    for_each_row(
        part, [&](int row) { std::copy_n(part.row(row), part.cols, out.row(row) + first_column); });
  }

  void gather_into(const Gather& gather, Tensor out) {
    gather.run([&](std::size_t /*index*/, int first, Tensor part) { place(part, first, out); });
  }

  std::unique_ptr<Backend> local_;
  Peers& peers_;
};

}  // namespace

std::unique_ptr<Backend> make_sharded_backend(std::unique_ptr<Backend> local, Peers& peers) {
  return std::make_unique<ShardedBackend>(std::move(local), peers);
}

}  // namespace graft
