#include "backend/cuda/kernels/embedding.h"

#include <algorithm>
#include <optional>
#include <variant>
#include <vector>

#include "backend/cuda/matmul.h"

namespace graft::cuda {
namespace {

// The table stays in its stored dtype or quantized form, and rows are dequantized on lookup.
class DeviceEmbeddingTable final : public EmbeddingTable {
 public:
  DeviceEmbeddingTable(Device& device, const CanonicalWeight& weight)
      : device_(device), view_{.rows = weight.rows, .cols = weight.cols} {
    std::visit(
        [&]<class Form>(const Form& form) {
          if constexpr (std::is_same_v<Form, BlockForm>) {
            blocks_ = &own_blocks_.emplace(device, pack_plain(weight));
            size_bytes_ = blocks_->size_bytes();
          } else {
            this->take(form);
          }
        },
        weight.form);
    release_file_pages(weight, 0, weight.rows);
  }

  // Reads the rows of a weight in blocks, which must outlive the table's last lookup.
  DeviceEmbeddingTable(Device& device, const DeviceWeight& blocks)
      : device_(device), blocks_(&blocks) {}

  [[nodiscard]] std::size_t size_bytes() const override { return size_bytes_; }
  [[nodiscard]] const TableView& view() const { return view_; }
  // If this is not null, view() is unused.
  [[nodiscard]] const DeviceWeight* blocks() const { return blocks_; }

 private:
  template <class Values>
  const typename Values::value_type* upload(const Values& values) {
    const DeviceBuffer& buffer =
        buffers_.emplace_back(device_.upload_bytes(std::as_bytes(std::span(values))));
    size_bytes_ += buffer.size_bytes();
    return buffer.as<typename Values::value_type>();
  }

  void take(const DenseForm& form) {
    const DType dtype = form.tensor.dtype;
    if (dtype == DType::kF16) view_.form = TableForm::kF16;
    if (dtype == DType::kBF16) view_.form = TableForm::kBf16;
    view_.row_bytes = product(view_.cols, size_of(dtype));
    view_.values = upload(form.tensor.bytes);
  }

  void take(const AffineIntForm& form) {
    take_codes(TableForm::kAffineInt, form.codes, form.scales);
    view_.zeros = upload(form.zeros);
  }

  void take(const CodebookForm& form) {
    take_codes(TableForm::kCodebook, form.codes, form.scales);
    view_.codebook = upload(form.table);
    view_.tensor_scale = form.tensor_scale;
  }

  void take(const Fp8Form& form) { take_codes(TableForm::kFp8, form.codes, form.scales); }

  void take_codes(TableForm form, const Codes& codes, const GroupScales& scales) {
    const int words_per_row = ceil_div(view_.cols, codes.codes_per_word());
    std::vector<std::uint32_t> words;
    words.reserve(product(view_.rows, words_per_row));
    for (int row = 0; row < view_.rows; ++row) {
      for (int index = 0; index < words_per_row; ++index) words.push_back(codes.word(row, index));
    }
    view_.form = form;
    view_.values = upload(std::as_bytes(std::span(words)));
    view_.row_bytes = product(words_per_row, sizeof(std::uint32_t));
    view_.bits = codes.bits;
    view_.group_size = scales.group_size;
    view_.group_of_column = upload(scales.group_of_column);
    view_.scales = upload(scales.values);
  }

  Device& device_;
  TableView view_;
  std::vector<DeviceBuffer> buffers_;
  std::optional<DeviceWeight> own_blocks_;
  const DeviceWeight* blocks_ = nullptr;
  std::size_t size_bytes_ = 0;
};

}  // namespace

std::unique_ptr<EmbeddingTable> CudaBackend::make_embedding_table(
    const CanonicalWeight& weight) const {
  return std::make_unique<DeviceEmbeddingTable>(*device_, weight);
}

std::unique_ptr<EmbeddingTable> CudaBackend::make_tied_table(const CanonicalWeight& weight,
                                                             const Weight& head) const {
  const auto& packed = static_cast<const DeviceWeight&>(head);
  if (!packed.view().has_blocks() || packed.is_lossy()) return make_embedding_table(weight);
  return std::make_unique<DeviceEmbeddingTable>(*device_, packed);
}

void CudaBackend::embed(const EmbeddingTable& table, std::span<const TokenId> tokens, Tensor out) {
  const auto launch = [&]<class View>(const char* kernel, const View& view, int threads_per_row) {
    const int num_threads = std::min(round_up(threads_per_row, 32), kMaxEmbedThreads);
    stream_.launch(kernel, {{out.rows, ceil_div(threads_per_row, num_threads)}, num_threads},
                   EmbedArgs<View>{view, stream_.put(tokens), stream_.token_slots(), out.data});
  };
  const auto& own = static_cast<const DeviceEmbeddingTable&>(table);
  if (const DeviceWeight* blocks = own.blocks()) {
    launch("embed_blocks", blocks->view(), blocks->cols() / kOctet);
  } else {
    launch("embed_tokens", own.view(), own.view().cols);
  }
}

}  // namespace graft::cuda
