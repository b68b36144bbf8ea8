#include "backend/cuda/nccl.h"
#include "backend/cuda/open.h"

namespace graft::cuda {
namespace {

constexpr const char* kNoKernels =
    "This build of graft has no CUDA kernels. Install it again with nvcc 12 or later on the PATH.";

}  // namespace

Opened open_gpu(const OpenOptions& /*options*/) { throw NoDevice(kNoKernels); }

std::unique_ptr<Nccl> load_nccl(Backend& /*backend*/) { throw NoDevice(kNoKernels); }

}  // namespace graft::cuda
