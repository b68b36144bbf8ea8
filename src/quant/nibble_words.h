#pragma once

#include <cstdint>
#include <vector>

#include "quant/canonical.h"

// 4-bit values packed eight to an I32 word along a tensor's last axis, as AWQ and Quark store them.

namespace graft {

struct NibbleWords {
  enum class Order : std::uint8_t {
    kNatural,
    kEvensFirst,  // from the lowest nibble up: values 0, 2, 4, 6, 1, 3, 5, 7
  };

  const StoredTensor& tensor;
  Order order = Order::kEvensFirst;
  // Whether the values are in two's complement. They are then read as unsigned ones, plus 8.
  bool is_signed = false;

  // Every value, in the order of the words.
  [[nodiscard]] std::vector<std::uint8_t> unpack() const;
  // The codes of a tensor that is [rows, cols / 8].
  [[nodiscard]] Codes codes_packed_by_input() const;
  // The codes of a tensor that is [cols, rows / 8].
  [[nodiscard]] Codes codes_packed_by_output() const;
};

}  // namespace graft
