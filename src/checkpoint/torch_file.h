#pragma once

#include <memory>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of a state dict that torch.save wrote, in its zip format or the one before it. The
// pickle in it is read as data and never run. Anything but a flat dict of tensors, plain or
// torchao's, is a CheckpointError. Row-major tensors are views of `file`, and may overlap.
std::vector<StoredTensor> read_torch_file(const std::shared_ptr<const FileBytes>& file);

}  // namespace graft
