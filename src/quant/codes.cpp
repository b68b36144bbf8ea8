#include "quant/codes.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "base/buffer.h"

namespace graft {
namespace {

constexpr std::size_t kWordBytes = 4;

struct Strides {
  std::size_t stream_bytes;
  std::size_t word_bytes;
};

Strides strides_of(const BitStreams& streams) {
  const std::size_t element = size_of(streams.tensor.dtype);
  const std::size_t row = product(streams.tensor.shape[1], element);
  return streams.along == BitStreams::Along::kRows ? Strides{row, element} : Strides{element, row};
}

template <class Word>
void gather_words(const std::byte* first, std::size_t stride_bytes, std::span<std::byte> out) {
  for (std::size_t i = 0; i < out.size() / sizeof(Word); ++i) {
    std::memcpy(&out[i * sizeof(Word)], first + i * stride_bytes, sizeof(Word));
  }
}

// One stream's bytes in order, zero-padded so that an 8-byte load is valid at any offset.
std::vector<std::byte> gather(const BitStreams& streams, int index) {
  const bool is_row = streams.along == BitStreams::Along::kRows;
  const std::size_t element = size_of(streams.tensor.dtype);
  const std::size_t size = product(streams.tensor.shape[is_row ? 1 : 0], element);
  const Strides strides = strides_of(streams);
  const std::byte* first = &streams.tensor.bytes[product(index, strides.stream_bytes)];
  std::vector<std::byte> bytes(size + sizeof(std::uint64_t));
  const auto copy = element == 1   ? gather_words<std::uint8_t>
                    : element == 2 ? gather_words<std::uint16_t>
                    : element == 4 ? gather_words<std::uint32_t>
                                   : gather_words<std::uint64_t>;
  copy(first, strides.word_bytes, std::span(bytes).first(size));
  return bytes;
}

bool is_canonical(const BitStreams& streams) {
  const Strides strides = strides_of(streams);
  const bool has_whole_words = streams.along == BitStreams::Along::kRows
                                   ? strides.stream_bytes % kWordBytes == 0
                                   : strides.stream_bytes == kWordBytes;
  return (streams.bits == 4 || streams.bits == 8) && has_whole_words;
}

Codes view_of(const BitStreams& streams) {
  const Strides strides = strides_of(streams);
  const std::byte* data = streams.tensor.bytes.data();
  const auto release = [tensor = streams.tensor](const void*) { tensor.release(); };
  return {streams.bits, data, strides.stream_bytes,
          streams.along == BitStreams::Along::kRows ? kWordBytes : strides.word_bytes,
          std::shared_ptr<const void>(data, release)};
}

}  // namespace

std::shared_ptr<std::uint8_t[]> allocate_codes(std::size_t size_bytes) {
  // The heap reuses memory without page faults, but never returns a thread's largest block to the
  // system, so large buffers are mapped instead.
  constexpr std::size_t kMaxHeapBytes = std::size_t{2} << 20;
  if (size_bytes < kMaxHeapBytes) return std::make_unique_for_overwrite<std::uint8_t[]>(size_bytes);
  const auto buffer = std::make_shared<Buffer>(size_bytes, Buffer::Pages::kHuge);
  return {buffer, buffer->as<std::uint8_t>()};
}

CodeBuffer::CodeBuffer(int rows, int cols, int bits)
    : bits_(bits),
      row_bytes_(product(num_words(cols, bits), kWordBytes)),
      bytes_(allocate_codes(product(rows, row_bytes_))) {
  for (int n = 0; n < rows; ++n) std::memset(row(n) + row_bytes_ - kWordBytes, 0, kWordBytes);
}

void CodeBuffer::set_row(int index, std::span<const std::uint8_t> codes) {
  std::uint8_t* out = row(index);
  if (bits_ == 8) {
    std::ranges::copy(codes, out);
    return;
  }
  for (std::size_t i = 0; i < codes.size() / 2; ++i) {
    out[i] = static_cast<std::uint8_t>(codes[2 * i] | codes[2 * i + 1] << 4);
  }
  if (codes.size() % 2 != 0) out[codes.size() / 2] = codes.back();
}

Codes CodeBuffer::codes() const {
  return {bits_, reinterpret_cast<const std::byte*>(bytes_.get()), row_bytes_, kWordBytes, bytes_};
}

Codes copy_of(const Codes& codes, int rows, int cols) {
  CodeBuffer copy(rows, cols, codes.bits);
  const int words_per_row = static_cast<int>(num_words(cols, codes.bits));
  for (int n = 0; n < rows; ++n) {
    for (int index = 0; index < words_per_row; ++index) {
      const std::uint32_t word = codes.word(n, index);
      std::memcpy(copy.row(n) + product(index, kWordBytes), &word, kWordBytes);
    }
  }
  return copy.codes();
}

void BitStreams::unpack(int index, std::span<std::uint8_t> out) const {
  const std::vector<std::byte> bytes = gather(*this, index);
  // A run is the fields from one load: those of a padded word, or else eight, in `bits` bytes.
  const std::size_t run_fields = has_padded_words ? 32 / bits : 8;
  const std::size_t run_bytes = has_padded_words ? kWordBytes : bits;
  const unsigned mask = (1U << bits) - 1;
  const int shift = bits;
  const std::byte* source = bytes.data();
  for (std::size_t i = 0; i < out.size(); i += run_fields, source += run_bytes) {
    auto run = load_unaligned<std::uint64_t>(source);
    for (std::uint8_t& field : out.subspan(i, std::min(run_fields, out.size() - i))) {
      field = static_cast<std::uint8_t>(run & mask);
      run >>= shift;
    }
  }
}

std::int64_t num_words(std::int64_t count, int bits, DType dtype) {
  return ceil_div(count * bits, static_cast<std::int64_t>(8 * size_of(dtype)));
}

Codes codes_of(const BitStreams& streams, int rows, int cols) {
  if (!streams.tensor.has_values) return {};
  if (is_canonical(streams)) return view_of(streams);
  CodeBuffer buffer(rows, cols, streams.bits <= 4 ? 4 : 8);
  std::vector<std::uint8_t> codes(cols);
  for (int n = 0; n < rows; ++n) {
    streams.unpack(n, codes);
    buffer.set_row(n, codes);
  }
  streams.tensor.release();
  return buffer.codes();
}

Codes codes_of_signed_bytes(const StoredTensor& tensor, int rows, int cols) {
  if (!tensor.has_values) return {};
  CodeBuffer buffer(rows, cols, 8);
  for (int n = 0; n < rows; ++n) {
    std::ranges::transform(
        tensor.bytes.subspan(product(n, cols), cols), buffer.row(n),
        [](std::byte value) { return std::to_integer<std::uint8_t>(value) ^ kSignedOffset; });
  }
  tensor.release();
  return buffer.codes();
}

}  // namespace graft
