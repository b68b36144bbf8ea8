#include "backend/cuda/open.h"

namespace graft::cuda {

Opened open_gpu(const OpenOptions& /*options*/) {
  throw NoDevice(
      "This build of graft has no CUDA kernels. Install it again with nvcc 12 or later on the "
      "PATH.");
}

}  // namespace graft::cuda
