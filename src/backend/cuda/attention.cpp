#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "backend/cuda/attention_plan.h"
#include "backend/cuda/copy.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda/paged_groups.h"
#include "backend/cuda/rope.h"
#include "backend/host/kv_rounding.h"

namespace graft::cuda {
namespace {

struct TiledKernel {
  AttentionTiling tiling;
  std::string_view name;
};

constexpr std::array kTiledKernels = {
    TiledKernel{{32}, "attend_32"},   TiledKernel{{64}, "attend_64"},
    TiledKernel{{96}, "attend_96"},   TiledKernel{{128}, "attend_128"},
    TiledKernel{{256}, "attend_256"}, TiledKernel{{512}, "attend_512"},
    TiledKernel{{576}, "attend_576"}};

// Null if heads of this size take the plain kernel.
const TiledKernel* find_tiled_kernel(Path path, const CacheView& cache) {
  if (path == Path::kPlain || cache.head_dim % 8 != 0 || cache.value_dim() % 8 != 0) return nullptr;
  for (const TiledKernel& kernel : kTiledKernels) {
    if (cache.head_dim <= kernel.tiling.dim && cache.value_dim() <= kernel.tiling.value_dim())
      return &kernel;
  }
  return nullptr;
}

CacheEncoding cache_encoding_of(KvType type, Path path) {
  switch (type) {
    case KvType::kFp8E4M3:
      return CacheEncoding::kE4M3;
    case KvType::kFp8E5M2:
      return CacheEncoding::kE5M2;
    case KvType::kInt8:
      return CacheEncoding::kInt8;
    default:
      return path == Path::kPlain ? CacheEncoding::kF32 : CacheEncoding::kF16;
  }
}

// The view's `data` is left null.
CacheView cache_view_of(const KvLayout& layout, Path path) {
  return {nullptr, cache_encoding_of(layout.type, path), layout.num_kv_heads, layout.head_dim,
          layout.latent_dim};
}

// A paged KV cache, in a KvStore or temporarily in the arena.
struct PagedCache {
  CacheView view;
  std::size_t size_bytes = 0;
  const float* fp8_scales = nullptr;
};

class DeviceKvStore final : public KvStore {
 public:
  DeviceKvStore(CudaBackend& backend, const KvLayout& layout, int num_blocks)
      : stream_(backend.stream()), view_(cache_view_of(layout, backend.path())) {
    pages_ = backend.device().allocate(num_blocks * view_.block_bytes());
    view_.data = pages_.as();
    if (!view_.has_codes()) return;
    std::vector<float> scales;
    for (int head = 0; head < layout.num_kv_heads; ++head) {
      scales.push_back(scale_of_head(layout.key_scales, head));
      scales.push_back(scale_of_head(layout.value_scales, head));
    }
    fp8_scales_ = backend.device().upload(scales);
  }

  [[nodiscard]] std::size_t size_bytes() const override { return pages_.size_bytes(); }
  [[nodiscard]] PagedCache cache() const { return {view_, size_bytes(), fp8_scales_.as<float>()}; }

  void copy_block(BlockId from, BlockId to) override {
    copy_floats(stream_, reinterpret_cast<const float*>(view_.page(from, 0, kKeySide)),
                reinterpret_cast<float*>(view_.page(to, 0, kKeySide)),
                view_.block_bytes() / sizeof(float));
  }

 private:
  Stream& stream_;
  CacheView view_;
  DeviceBuffer pages_;
  DeviceBuffer fp8_scales_;
};

void attend_in_tiles(Stream& stream, const TiledKernel& kernel, const AttentionPlan& plan,
                     AttentionArgs common, Tensor out) {
  const Arena::Scope scope(stream.arena());
  const std::size_t num_floats = product(out.rows, out.cols);
  if (reinterpret_cast<std::uintptr_t>(out.data) % 16 != 0) {
    common.out = stream.arena().allocate<float>(num_floats);
  }
  // With few rows a thread block is memory-bound, so it keeps more tiles in flight.
  const bool has_few_rows = plan.most_rows <= kWarpRows;
  const TiledAttentionArgs args{.common = common,
                                .tasks = plan.tasks,
                                .partials = stream.arena().allocate<float>(plan.num_partial_floats),
                                .counters = stream.counters(),
                                .num_stages = has_few_rows ? kDeepStages : kShallowStages};
  const int shared_bytes = kernel.tiling.queries_offset(args.num_stages) +
                           round_up(plan.most_rows, kWarpRows) * kernel.tiling.row_bytes();
  stream.launch(kernel.name,
                {{plan.num_tasks * common.cache.num_heads}, kAttentionThreads, shared_bytes}, args,
                Start::kEarly);
  if (common.out != out.data) copy_floats(stream, common.out, out.data, num_floats);
}

void store_and_attend(CudaBackend& backend, const AttentionOp& op, const PagedCache& cache,
                      std::optional<int> lookahead = {}, const DistanceBias& bias = {}) {
  constexpr float kRoundsToInfiniteHalf = 65520;
  Stream& stream = backend.stream();
  const CacheView& view = cache.view;
  if (view.num_heads == 0) return;
  if (op.k.rows > 0) {
    const float limit = backend.path() == Path::kPlain ? std::numeric_limits<float>::infinity()
                                                       : kRoundsToInfiniteHalf;
    store_keys(stream, op.k, {view, op.v.data, plan_slots(backend, op), cache.fp8_scales, limit},
               cache.size_bytes);
  }
  if (op.q.rows == 0) return;

  const TiledKernel* tiled = find_tiled_kernel(backend.path(), view);
  const AttentionPlan plan =
      plan_attention(backend, op, view, tiled == nullptr ? 0 : tiled->tiling.max_rows(), lookahead);
  const int num_heads = op.q.cols / view.head_dim;
  const AttentionArgs args{.cache = view,
                           .q = op.q.data,
                           .out = op.out.data,
                           .visible = plan.visible,
                           .group_size = num_heads / view.num_heads,
                           .scale = op.scale,
                           .score_cap = op.score_cap.value_or(0.0F),
                           .sinks = op.sinks.rows > 0 ? op.sinks.data : nullptr,
                           .bias = bias};
  if (tiled != nullptr) return attend_in_tiles(stream, *tiled, plan, args, op.out);
  stream.launch("attend_plain", {{op.q.rows * num_heads}, kPlainAttentionThreads}, args);
}

}  // namespace

std::unique_ptr<KvStore> CudaBackend::make_kv_store(const KvLayout& layout, int num_blocks) const {
  // The const_cast is safe: constructing a store does not modify the stream. Only copy_block does,
  // on the thread that calls the ops.
  return std::make_unique<DeviceKvStore>(const_cast<CudaBackend&>(*this), layout, num_blocks);
}

std::size_t CudaBackend::kv_block_bytes(const KvLayout& layout) const {
  return cache_view_of(layout, path_).block_bytes();
}

void CudaBackend::attention(const AttentionOp& op, KvStore& store) {
  store_and_attend(*this, op, static_cast<DeviceKvStore&>(store).cache());
}

void CudaBackend::whole_attention(const WholeAttentionOp& op) {
  const Arena::Scope scope(arena());
  const PagedGroups groups(op.groups);
  PagedCache cache{cache_view_of({op.k.cols / op.head_dim, op.head_dim}, path_)};
  cache.size_bytes = groups.num_blocks() * cache.view.block_bytes();
  cache.view.data = arena().allocate_bytes(cache.size_bytes);
  AttentionOp paged = groups.as_paged(op);
  std::optional<int> reach;
  if (op.reach && *op.reach < op.k.rows) {
    reach = op.reach;
    paged.attention_window.window = *reach + 1;
  }
  DistanceBias bias{};
  if (op.distance_bias.rows > 0) {
    bias = {op.distance_bias.data, plan_query_indexes(*this, op), op.distance_bias.cols / 2};
  }
  store_and_attend(*this, paged, cache, reach, bias);
}

}  // namespace graft::cuda
