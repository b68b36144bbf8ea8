// A stand-in for libnccl.so.2 that gathers through the process's own MPI. It shows that graft gives
// NCCL the right context, stream and buffers. It cannot show that the real library agrees with it.
//
// STAND_IN_NCCL_FAULT=join fails to connect rank 1, and =values gives rank 1 a wrong value.

#include <dlfcn.h>
#include <mpi.h>

#include <array>
#include <cstdlib>
#include <string_view>
#include <vector>

namespace {

enum Result { kSuccess = 0, kCudaError = 1, kSystemError = 2, kInvalidArgument = 4 };
constexpr int kFloat32 = 7;

struct UniqueId {
  std::array<char, 128> bytes;
};

struct Communicator {
  int rank;
  int num_ranks;
};

template <class... Arguments>
bool call_driver(const char* name, Arguments... arguments) {
  static void* const kLibrary = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(kLibrary, name))(arguments...) == 0;
}

bool has_fault(std::string_view kind, int rank) {
  const char* fault = std::getenv("STAND_IN_NCCL_FAULT");
  return rank == 1 && fault != nullptr && fault == kind;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

Result ncclGetVersion(int* version) {
  *version = 29907;
  return kSuccess;
}

const char* ncclGetErrorString(Result result) {
  return result == kSystemError ? "a planted fault" : "a wrong call";
}

// Like a real id, it has zeros among its bytes.
Result ncclGetUniqueId(UniqueId* id) {
  *id = {};
  id->bytes.back() = 'z';
  return kSuccess;
}

Result ncclCommInitRank(Communicator** communicator, int num_ranks, UniqueId id, int rank) {
  if (id.bytes.back() != 'z') return kInvalidArgument;
  if (!call_driver("cuCtxSynchronize")) return kCudaError;  // it fails with no current context
  if (has_fault("join", rank)) return kSystemError;
  *communicator = new Communicator{rank, num_ranks};
  return kSuccess;
}

Result ncclCommAbort(Communicator* communicator) {
  delete communicator;
  return kSuccess;
}

Result ncclAllGather(const float* own, float* all, std::size_t count, int type,
                     const Communicator* communicator, void* stream) {
  if (type != kFloat32 || own != all + communicator->rank * count) return kInvalidArgument;
  std::vector<float> values(count * communicator->num_ranks);
  if (!call_driver("cuStreamSynchronize", stream) ||
      !call_driver("cuMemcpyDtoH_v2", &values[communicator->rank * count], own,
                   count * sizeof(float))) {
    return kCudaError;
  }
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, values.data(), static_cast<int>(count),
                MPI_FLOAT, MPI_COMM_WORLD);
  if (has_fault("values", communicator->rank)) values.front() += 1;
  const bool is_copied = call_driver("cuMemcpyHtoDAsync_v2", all, values.data(),
                                     values.size() * sizeof(float), stream) &&
                         call_driver("cuStreamSynchronize", stream);
  return is_copied ? kSuccess : kCudaError;
}
}
// NOLINTEND(readability-identifier-naming)
