#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <span>
#include <string>
#include <string_view>

#include "backend/cuda/launch_list.h"
#include "backend/cuda/staging.h"

namespace graft::cuda {

// Kernel choices that do not change any bit of a result. Where one is unset, each op decides by the
// size of its work. Tests and benchmarks set them to exercise every variant of a kernel.
struct Tuning {
  std::optional<int> tile_tokens;  // tokens per thread block of the matmul
  std::optional<bool> split_k;     // split-K in the matmul
  std::optional<bool> split_kv;    // split-KV in attention: a thread block per span of keys
  bool fuses = true;               // whether an op may be fused into the previous launch
  bool uses_graphs = true;
  bool overlaps = true;  // whether a kernel may start before the previous one ends
};

// kEarly is for a kernel that follows the rules of kernels/overlap.cuh.
enum class Start : std::uint8_t { kAfterEarlier, kEarly };

// Values that kernels write and the host then reads.
template <class T>
struct Result {
  T* device = nullptr;
  // The span is valid for as long as a copy of this function lives.
  Pending<std::span<const T>> get;
};

// Collects the launches of a step, and one buffer, the table, with all the host data that they
// read. submit() uploads the table and runs the launches. Returned pointers are on the device.
//
// A list is replayed as a graph only if its kernels, grids and arguments recur. So whatever changes
// between two decoding steps of the same batch (tokens, lengths, block tables) belongs in the
// table, and not in a kernel's arguments.
class Stream {
 public:
  static constexpr int kNumCounters = 1 << 16;

  // Unless `may_overlap`, every kernel starts after the previous one has ended.
  Stream(std::shared_ptr<Device> device, bool may_overlap);
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  Tuning tuning;

  [[nodiscard]] const Device& device() const { return *device_; }
  [[nodiscard]] const Gpu& gpu() const { return device_->gpu(); }
  // For tensors and scratch memory, aligned to 128 bytes.
  Arena& arena() { return arena_; }
  std::size_t reserve_arena(const std::function<void()>& step);
  // kNumCounters zeroed counters for arrives_last(). A kernel must leave them zero.
  [[nodiscard]] int* counters() const { return counters_.as<int>(); }
  // kNumTokenSlots device slots, where the sampler leaves tokens for later steps to read.
  [[nodiscard]] TokenId* token_slots() const { return token_slots_.as<TokenId>(); }

  // Copies a range into the table, aligned to 16 bytes. Its address depends only on the sizes of
  // the earlier calls of put(), so it suits a kernel's arguments.
  template <std::ranges::contiguous_range Values>
  auto put(const Values& values) {
    return copy(values, open().add_fixed(std::span(values).size_bytes()));
  }
  // As put(), for data whose size varies between steps. The address varies too, so store it in data
  // passed to put(), and not in a kernel's arguments.
  template <std::ranges::contiguous_range Values>
  auto put_variable(const Values& values) {
    return copy(values, open().add_variable(std::span(values).size_bytes()));
  }
  // Pointers from put() and put_variable() stay valid until this number changes.
  [[nodiscard]] std::uint64_t num_submissions() const { return num_submissions_; }

  // Room for `count` values, aligned to 16 bytes. All results of a submission come back together.
  template <class T>
  Result<T> result(std::size_t count) {
    const Staged staged = open().add_result(count * sizeof(T));
    const std::span values(reinterpret_cast<const T*>(staged.host), count);
    return {reinterpret_cast<T*>(staged.device), [this, values, staging = open_] {
              wait_for(*staging);
              return values;
            }};
  }

  // Queues the extern "C" kernel of that name, which takes one Args by value. With no blocks it
  // does nothing.
  template <class Args>
  void launch(std::string_view kernel, const LaunchShape& shape, Args args,
              Start start = Start::kAfterEarlier) {
    static_assert(std::is_trivially_copyable_v<Args> && sizeof(Args) <= 4096);
#if __has_builtin(__builtin_clear_padding)
    __builtin_clear_padding(&args);  // padding bytes would make equal lists compare unequal
#endif
    append(kernel, shape, std::as_bytes(std::span(&args, 1)), start);
  }

  // The arguments of the latest launch. To fuse with it, call drop_last_launch() and launch the
  // combined work. Returns nullopt if that launch is of another kernel or has been submitted, or if
  // fusion is off.
  template <class Args>
  [[nodiscard]] std::optional<Args> last_launch(std::string_view kernel) const {
    if (!may_fuse_with(kernel)) return std::nullopt;
    Args args;
    std::memcpy(&args, list_.args_of(list_.launches().size() - 1).data(), sizeof(Args));
    return args;
  }
  void drop_last_launch() { list_.drop_last(); }

  void submit();

  [[nodiscard]] std::uint64_t num_replays() const { return launcher_.num_replays(); }

 private:
  struct Kernel {
    CUfunction function = nullptr;
    int shared_bytes = 0;  // the most dynamic shared memory that it has been allowed
    bool can_overlap = false;
  };

  template <class Values>
  static auto copy(const Values& values, Staged staged) {
    using T = std::ranges::range_value_t<Values>;
    static_assert(std::is_trivially_copyable_v<T>);
    std::ranges::copy(std::as_bytes(std::span(values)), staged.host);
    return reinterpret_cast<const T*>(staged.device);
  }

  // The staging of the list that is being collected.
  Staging& open();
  std::shared_ptr<Staging> find_free_staging();
  [[nodiscard]] Kernel load_kernel(std::string_view name) const;
  void append(std::string_view name, const LaunchShape& shape, std::span<const std::byte> args,
              Start start);
  [[nodiscard]] bool may_fuse_with(std::string_view name) const;
  void wait_for(Staging& staging);
  void discard();
  [[nodiscard]] Arena make_arena(std::size_t least_chunk_bytes) const;

  std::shared_ptr<Device> device_;
  bool may_overlap_;
  DeviceBuffer table_;
  DeviceBuffer results_;
  DeviceBuffer counters_;
  DeviceBuffer token_slots_;
  Arena arena_;
  std::map<std::string, Kernel, std::less<>> kernels_;
  LaunchList list_;
  Launcher launcher_;
  std::shared_ptr<Staging> open_;
  std::deque<std::shared_ptr<Staging>> submitted_;  // the oldest first
  std::uint64_t num_submissions_ = 0;
  bool is_dry_run_ = false;
};

}  // namespace graft::cuda
