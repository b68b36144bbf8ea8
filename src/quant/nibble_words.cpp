#include "quant/nibble_words.h"

#include <algorithm>
#include <array>

#include "quant/codes.h"

namespace graft {
namespace {

using Order = NibbleWords::Order;

// Which nibble of a word holds value `index`.
constexpr int nibble_of(Order order, int index) {
  return order == Order::kNatural ? index : index / 2 + index % 2 * 4;
}

std::uint32_t sign_bits_of(const NibbleWords& words) { return words.is_signed ? 0x88888888 : 0; }

// Word `index`, unsigned and in natural order.
std::uint32_t natural_word(const NibbleWords& words, std::size_t index) {
  const auto stored = load_unaligned<std::uint32_t>(&words.tensor.bytes[4 * index]);
  std::uint32_t word = 0;
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) word |= (stored >> (4 * nibble_of(words.order, i)) & 0xF) << (4 * i);
  return word ^ sign_bits_of(words);
}

// One stage of a transposition: swaps the off-diagonal squares of side kSide.
template <int kSide, std::uint32_t kMask>
void swap_squares(std::array<std::uint32_t, 8>& words) {
#pragma GCC unroll 8
  for (int i = 0; i < 8; ++i) {
    if ((i & kSide) != 0) continue;
    const std::uint32_t change = ((words[i] >> (4 * kSide)) ^ words[i + kSide]) & kMask;
    words[i] ^= change << (4 * kSide);
    words[i + kSide] ^= change;
  }
}

// Transposes eight input channels' rows, of `width` words each, into one word per output channel.
template <Order kOrder>
void transpose_nibbles(std::array<const std::byte*, 8> inputs, std::size_t width,
                       std::uint32_t sign_bits, std::uint32_t* __restrict out) {
  for (std::size_t j = 0; j < width; ++j) {
    std::array<std::uint32_t, 8> words{};
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) words[i] = load_unaligned<std::uint32_t>(inputs[i] + 4 * j);
    swap_squares<4, 0x0000FFFF>(words);
    swap_squares<2, 0x00FF00FF>(words);
    swap_squares<1, 0x0F0F0F0F>(words);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) out[8 * j + i] = words[nibble_of(kOrder, i)] ^ sign_bits;
  }
}

}  // namespace

std::vector<std::uint8_t> NibbleWords::unpack() const {
  std::vector<std::uint8_t> values(8 * tensor.num_elements());
  for (std::size_t j = 0; j < tensor.num_elements(); ++j) {
    const std::uint32_t word = natural_word(*this, j);
    for (int i = 0; i < 8; ++i) values[8 * j + i] = (word >> (4 * i)) & 0xF;
  }
  tensor.release();
  return values;
}

Codes NibbleWords::codes_packed_by_input() const {
  const auto memory = allocate_codes(tensor.bytes.size());
  auto* words = reinterpret_cast<std::uint32_t*>(memory.get());
  const std::size_t count = tensor.num_elements();
  for (std::size_t j = 0; j < count; ++j) words[j] = natural_word(*this, j);
  tensor.release();
  return {4, reinterpret_cast<const std::byte*>(words), product(tensor.shape[1], 4), 4, memory};
}

// Repacks the words as [cols / 8, rows], which keeps reads and writes sequential.
Codes NibbleWords::codes_packed_by_output() const {
  const std::size_t cols = tensor.shape[0];
  const std::size_t width = tensor.shape[1];
  const std::size_t num_bands = ceil_div(cols, 8);
  const auto memory = allocate_codes(num_bands * width * 8 * 4);
  auto* words = reinterpret_cast<std::uint32_t*>(memory.get());
  const auto transpose_band = order == Order::kNatural ? transpose_nibbles<Order::kNatural>
                                                       : transpose_nibbles<Order::kEvensFirst>;
  for (std::size_t band = 0; band < num_bands; ++band) {
    std::array<const std::byte*, 8> inputs{};
    for (std::size_t i = 0; i < 8; ++i) {
      inputs[i] = &tensor.bytes[std::min(8 * band + i, cols - 1) * width * 4];
    }
    transpose_band(inputs, width, sign_bits_of(*this), words + band * width * 8);
  }
  tensor.release();
  return {4, reinterpret_cast<const std::byte*>(words), 4, width * 8 * 4, memory};
}

}  // namespace graft
