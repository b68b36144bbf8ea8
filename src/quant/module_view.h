#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/ledger.h"
#include "quant/format.h"

// Formats read a module from "<name>.weight" and its companions, [outputs, inputs]. This restates
// in those terms whatever is stored otherwise: fused experts, bare tensors and convolutions.

namespace graft {

struct ModuleView {
  struct Range {
    std::int64_t first = 0;
    std::int64_t count = 0;
  };

  // One of the checkpoint's tensors, or an expert's share of it.
  struct Piece {
    const StoredTensor* whole = nullptr;
    std::string suffix;  // as a format knows it, such as "weight_scale"
    StoredTensor view;
    // If set, these columns of `view` are the piece's rows.
    std::optional<Range> columns;
  };

  // What to read. The module is its rows from `first_row` on.
  ModuleSpec spec;
  int first_row = 0;
  std::vector<Piece> pieces;
  Stack stack;

  // The pieces as the tensors of `spec`. Only transposed ones are copied.
  [[nodiscard]] std::vector<StoredTensor> tensors() const;
};

// Nothing if the module is stored in the usual way, or not at all. Reads no values. Throws
// CheckpointError.
std::optional<ModuleView> find_module_view(const ModuleSpec& module, const Ledger& ledger,
                                           Format::Fusing fusing = Format::Fusing::kEachExpert);

}  // namespace graft
