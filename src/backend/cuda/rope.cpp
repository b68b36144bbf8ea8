#include "backend/cuda/rope.h"

#include <cstdint>

#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {
namespace {

constexpr std::string_view kRotateAndStore = "rotate_and_store";

struct AddressRange {
  AddressRange(const void* first, std::size_t size_bytes)
      : begin(reinterpret_cast<std::uintptr_t>(first)), end(begin + size_bytes) {}

  [[nodiscard]] bool overlaps(const AddressRange& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  std::uintptr_t begin;
  std::uintptr_t end;
};

AddressRange addresses_of_heads(const HeadRotation& rotation) {
  return {rotation.x, product(rotation.count(), rotation.head_dim, sizeof(float))};
}

// Whether a rotation reads or writes any of the range.
bool rotation_touches(const HeadRotation& rotation, const AddressRange& range) {
  return range.overlaps(addresses_of_heads(rotation)) ||
         range.overlaps(
             {rotation.angles, product(rotation.num_rows, 2, rotation.num_angles, sizeof(float))});
}

// The latest launch, if it is a rotate_and_store with no cache write.
std::optional<RotateAndStoreArgs> last_rotations(const Stream& stream) {
  const auto last = stream.last_launch<RotateAndStoreArgs>(kRotateAndStore);
  return last && last->write.slots == nullptr ? last : std::nullopt;
}

// Whether the cache write can be fused into the launch `last`. The overlap checks are needed
// because the arena may have reused the memory of the rotations' angles for a temporary cache.
bool can_join_rotations(const RotateAndStoreArgs& last, const HeadRotation& keys,
                        const CacheWrite& write, std::size_t cache_bytes) {
  if (last.keys.x != keys.x || last.keys.num_rows != keys.num_rows ||
      last.keys.num_heads != keys.num_heads || last.keys.head_dim != keys.head_dim) {
    return false;
  }
  const AddressRange values(write.values, product(keys.count(), keys.head_dim, sizeof(float)));
  return std::ranges::none_of(std::array{last.other, last.keys}, [&](const HeadRotation& each) {
    return values.overlaps(addresses_of_heads(each)) ||
           rotation_touches(each, {write.cache.data, cache_bytes});
  });
}

void launch_rotate_and_store(Stream& stream, const RotateAndStoreArgs& args) {
  const int num_blocks = ceil_div(args.other.count() + args.keys.count(), kRopeHeadsPerBlock);
  stream.launch(kRotateAndStore, {{num_blocks}, kRopeThreads}, args, Start::kEarly);
}

}  // namespace

void CudaBackend::rope_angles(std::span<const Position> positions, const Vector& frequencies,
                              std::span<const int> axes, float factor, Tensor out) {
  static_assert(sizeof(Position) == 3 * sizeof(int));
  const int num_angles = out.cols / 2;
  const RopeAnglesArgs args{.positions = reinterpret_cast<const int*>(stream_.put(positions)),
                            .frequencies = values_of(&frequencies),
                            .axes = axes.empty() ? nullptr : stream_.put(axes),
                            .out = out.data,
                            .num_rows = out.rows,
                            .num_angles = num_angles,
                            .factor = factor};
  stream_.launch("rope_angles", {{ceil_div(out.rows * num_angles, kRopeThreads)}, kRopeThreads},
                 args);
}

void CudaBackend::rotate(Tensor x, const Rotation& rotation, Tensor angles) {
  if (x.rows == 0 || x.cols == 0) return;
  RotateAndStoreArgs args{};
  args.keys = {.x = x.data,
               .angles = angles.data,
               .num_rows = x.rows,
               .num_heads = x.cols / rotation.head_dim,
               .head_dim = rotation.head_dim,
               .num_angles = angles.cols / 2,
               .first_channel = rotation.first_channel,
               .pairs_neighbours = rotation.pairs_neighbours};
  const auto last = last_rotations(stream_);
  if (last && last->other.count() == 0 &&
      !rotation_touches(last->keys, addresses_of_heads(args.keys)) &&
      !rotation_touches(args.keys, addresses_of_heads(last->keys))) {
    args.other = last->keys;
    stream_.drop_last_launch();
  }
  launch_rotate_and_store(stream_, args);
}

void store_keys(Stream& stream, Tensor keys, const CacheWrite& write, std::size_t cache_bytes) {
  RotateAndStoreArgs args{};
  args.keys = {.x = keys.data,
               .num_rows = keys.rows,
               .num_heads = write.cache.num_heads,
               .head_dim = write.cache.head_dim};
  const auto last = last_rotations(stream);
  if (last && can_join_rotations(*last, args.keys, write, cache_bytes)) {
    args = *last;
    stream.drop_last_launch();
  }
  args.write = write;
  launch_rotate_and_store(stream, args);
}

}  // namespace graft::cuda
