#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/ledger.h"
#include "quant/format.h"

// Formats read a module from "<name>.weight", [outputs, inputs], and its companion tensors. A
// module view presents in that form a module that is stored differently: a fused expert, a bare
// tensor, a convolution, a Conv1D, or tensors that have an Arrangement.

namespace graft {

struct ModuleView {
  struct Range {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  // One of the checkpoint's tensors, or an expert's slice of it.
  struct Piece {
    const StoredTensor* whole = nullptr;
    std::string suffix;  // as a format knows it, such as "weight_scale"
    StoredTensor view;
    // If set, the piece is the transpose of these columns of `view`.
    std::optional<Range> columns;
  };

  // The matrix to read. The requested module is this matrix's rows from `first_row` on,
  // `row_step` apart.
  ModuleSpec spec;
  int first_row = 0;
  std::vector<Piece> pieces;
  Stack stack;
  int row_step = 1;

  // The pieces as the tensors of `spec`. Only transposed and arranged ones are copied.
  [[nodiscard]] std::vector<StoredTensor> tensors() const;
};

// Nothing if the module is stored in the usual way, or not at all. Reads no values. Throws
// CheckpointError.
std::optional<ModuleView> find_module_view(const ModuleSpec& module, const Ledger& ledger,
                                           Format::Fusing fusing = Format::Fusing::kEachExpert);

}  // namespace graft
