#include "backend/host/embedding_table.h"

#include <utility>
#include <vector>

#include "quant/codes.h"

namespace graft {
namespace {

void copy_stored_row(const StoredTensor& table, std::size_t row, std::vector<std::byte>& out) {
  out.resize(table.bytes.size() / table.shape[0]);
  table.file->copy(table.bytes.subspan(row * out.size(), out.size()), out.data());
}

Digest sample_rows(const StoredTensor& table) {
  constexpr std::int64_t kSamples = 64;
  Digest digest;
  std::vector<std::byte> stored;
  for (std::int64_t i = 0; i <= kSamples; ++i) {
    copy_stored_row(table, (table.shape[0] - 1) * i / kSamples, stored);
    digest = digest.with_bytes(stored);
  }
  return digest;
}

}  // namespace

HostEmbeddingTable::HostEmbeddingTable(CanonicalWeight weight) : weight_(std::move(weight)) {
  std::visit(
      [&](auto& form) {
        if constexpr (requires { form.tensor; }) {
          write_time_ns_ = form.tensor.file->write_time_ns();
          sample_ = sample_rows(form.tensor);
        } else {
          form.codes = copy_of(form.codes, weight_.rows, weight_.cols);
        }
      },
      weight_.form);
}

void HostEmbeddingTable::look_up(std::span<const TokenId> tokens, Tensor out) const {
  const auto row_of_out = [&](int i) { return std::span(out.row(i), product(weight_.cols)); };
  if (weight_.stored_rows() == nullptr) {
    for (int i = 0; i < out.rows; ++i) dequantize_row(weight_, tokens[i], row_of_out(i));
    return;
  }
  const StoredTensor& table = *weight_.stored_rows();
  const auto* blocks = std::get_if<BlockForm>(&weight_.form);
  std::vector<std::byte> stored;
  for (int i = 0; i < out.rows; ++i) {
    copy_stored_row(table, tokens[i], stored);
    if (blocks != nullptr) {
      blocks->decode(stored.data(), row_of_out(i));
    } else {
      table.decode(stored.data(), row_of_out(i));
    }
  }
  // Check the mtime after reading, so that a write during the reads is caught too.
  const std::int64_t write_time_ns = table.file->write_time_ns();
  if (write_time_ns != write_time_ns_ && sample_rows(table) != sample_) {
    table.fail(
        "was rewritten after the model was loaded. Load it again, and replace a checkpoint that is "
        "in use only by renaming.");
  }
  write_time_ns_ = write_time_ns;
}

}  // namespace graft
