#include "backend/cuda/nccl.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include <array>

#include "backend/cuda/cuda_backend.h"

namespace graft::cuda {
namespace {

// The part of nccl.h that graft uses, which has been the same in every release of NCCL 2. With it
// here, NCCL is not needed to build.
struct NcclCalls {
  struct UniqueId {
    std::array<char, 128> bytes;
  };
  using Communicator = void*;
  static constexpr int kFloat32 = 7;

  int (*get_version)(int* version) = nullptr;
  const char* (*get_error_string)(int result) = nullptr;
  int (*get_unique_id)(UniqueId* id) = nullptr;
  int (*init_rank)(Communicator* communicator, int num_ranks, UniqueId id, int rank) = nullptr;
  int (*abort)(Communicator communicator) = nullptr;
  int (*all_gather)(const void* own, void* all, std::size_t count, int type,
                    Communicator communicator, CUstream stream) = nullptr;
};

NcclCalls find_nccl_calls() {
  void* library = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw DeviceError(fmt::format(
        "NCCL does not load ({}). Install it, or put its folder on LD_LIBRARY_PATH.", dlerror()));
  }
  const auto find = [&]<class Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) throw DeviceError(fmt::format("NCCL lacks {}. Update it.", name));
  };
  NcclCalls calls;
  find("ncclGetVersion", calls.get_version);
  find("ncclGetErrorString", calls.get_error_string);
  find("ncclGetUniqueId", calls.get_unique_id);
  find("ncclCommInitRank", calls.init_rank);
  find("ncclCommAbort", calls.abort);
  find("ncclAllGather", calls.all_gather);
  return calls;
}

// NCCL takes the GPU whose context is current.
class LoadedNccl final : public Nccl {
 public:
  explicit LoadedNccl(CudaBackend& backend)
      : backend_(backend), device_(backend.device().shared_from_this()) {}

  // Unlike ncclCommDestroy, this does not wait for the other ranks.
  ~LoadedNccl() override {
    const Device::Current current(*device_);
    if (communicator_ != nullptr) calls_.abort(communicator_);
  }

  [[nodiscard]] std::string version() const override {
    int code = 0;
    require(calls_.get_version(&code), "giving its version");
    const int major_unit = code < 10000 ? 1000 : 10000;  // NCCL's version encoding changed in 2.9
    return fmt::format("{}.{}.{}", code / major_unit, code % major_unit / 100, code % 100);
  }

  [[nodiscard]] std::string make_id() const override {
    const Device::Current current(*device_);
    NcclCalls::UniqueId id{};
    require(calls_.get_unique_id(&id), "starting");
    return {id.bytes.begin(), id.bytes.end()};
  }

  void join(const std::string& id, int rank, int num_ranks) override {
    const Device::Current current(*device_);
    NcclCalls::UniqueId unique{};
    id.copy(unique.bytes.data(), unique.bytes.size());
    NcclCalls::Communicator joined = nullptr;
    require(calls_.init_rank(&joined, num_ranks, unique, rank), "connecting the GPUs");
    communicator_ = joined;
    rank_ = rank;
  }

  void all_gather(Tensor parts) override {
    backend_.submit();
    const Device::Current current(*device_);
    require(calls_.all_gather(parts.row(rank_), parts.data, parts.cols, NcclCalls::kFloat32,
                              communicator_, static_cast<CUstream>(backend_.native_stream())),
            "gathering");
  }

 private:
  void require(int result, const char* action) const {
    if (result == 0) return;
    throw DeviceError(
        fmt::format("NCCL failed while {}: {}. NCCL_DEBUG=INFO says more, and GRAFT_NCCL=0 does "
                    "without it.",
                    action, calls_.get_error_string(result)));
  }

  NcclCalls calls_ = find_nccl_calls();
  CudaBackend& backend_;
  std::shared_ptr<Device> device_;
  NcclCalls::Communicator communicator_ = nullptr;
  int rank_ = 0;
};

}  // namespace

std::unique_ptr<Nccl> load_nccl(Backend& backend) {
  return std::make_unique<LoadedNccl>(dynamic_cast<CudaBackend&>(backend));
}

}  // namespace graft::cuda
