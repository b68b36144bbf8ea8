#pragma once

#include <cstdint>
#include <span>

#include "backend/operands.h"
#include "base/digest.h"
#include "quant/canonical.h"

namespace graft {

// An embedding table in host memory. A dense or block table is read from its file on demand, since
// few of its rows are ever used. Any other is copied.
class HostEmbeddingTable final : public EmbeddingTable {
 public:
  explicit HostEmbeddingTable(CanonicalWeight weight);

  [[nodiscard]] std::size_t size_bytes() const override { return resident_bytes(weight_); }

  // Throws CheckpointError if the table's file has been cut short or rewritten since the load.
  void look_up(std::span<const TokenId> tokens, Tensor out) const;

 private:
  CanonicalWeight weight_;
  // A hash of sampled rows, to tell a rewritten file from one whose mtime alone has changed.
  Digest sample_;
  mutable std::int64_t write_time_ns_ = 0;
};

}  // namespace graft
