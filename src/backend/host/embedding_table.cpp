#include "backend/host/embedding_table.h"

#include <utility>
#include <vector>

#include "quant/codes.h"

namespace graft {
namespace {

void copy_stored_rows(const StoredTensor& table, std::size_t first, int count,
                      std::vector<std::byte>& out) {
  const std::size_t row_bytes = table.bytes.size() / table.shape[0];
  out.resize(count * row_bytes);
  table.file->copy(table.bytes.subspan(first * row_bytes, out.size()), out.data());
}

Digest sample_rows(const StoredTensor& table) {
  constexpr std::int64_t kSamples = 64;
  Digest digest;
  std::vector<std::byte> stored;
  for (std::int64_t i = 0; i <= kSamples; ++i) {
    copy_stored_rows(table, (table.shape[0] - 1) * i / kSamples, 1, stored);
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
  for (int begin = 0, end = 1; begin < out.rows; begin = end++) {
    // One read serves a run of equal or consecutive ids, as token types and positions are.
    while (end < out.rows && (tokens[end] == tokens[end - 1] || tokens[end] == tokens[end - 1] + 1))
      ++end;
    const int count = tokens[end - 1] - tokens[begin] + 1;
    copy_stored_rows(table, tokens[begin], count, stored);
    for (int i = begin; i < end; ++i) {
      const std::byte* row = &stored[stored.size() / count * (tokens[i] - tokens[begin])];
      if (blocks != nullptr) {
        blocks->decode(row, row_of_out(i));
      } else {
        table.decode(row, row_of_out(i));
      }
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
