#pragma once

#include <memory>
#include <vector>

#include "base/file_bytes.h"
#include "checkpoint/stored_tensor.h"

namespace graft {

// The tensors of a state dict that torch.save wrote, in its zip format. The pickle in it is read as
// data and never run. Anything but a flat dict of tensors is a CheckpointError.
std::vector<StoredTensor> read_torch_file(const std::shared_ptr<const FileBytes>& file);

}  // namespace graft
