#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/block_types.h"
#include "base/dtype.h"
#include "base/file_bytes.h"
#include "graft/errors.h"

namespace graft {

struct Arrangement;

using Shape = std::vector<std::int64_t>;

// Such as "[256, 64]".
std::string format_shape(const Shape& shape);

// A row-major tensor as stored in a file. Every failure is a CheckpointError that names the file
// and the tensor.
struct StoredTensor {
  std::string name;
  DType dtype = DType::kF32;
  Shape shape;
  // Exactly num_elements() values, with no promise of alignment. `file` keeps them alive.
  std::span<const std::byte> bytes;
  std::shared_ptr<const FileBytes> file;
  // False when loading from headers alone. Then `bytes` must not be read, every check of values
  // passes, and anything decoded from the values is empty.
  bool has_values = true;
  std::string former_name;  // the name in the file, if it differs from `name`
  // Set if the tensor is quantized in blocks. It is then U8, and its last extent counts bytes.
  const BlockScheme* blocks = nullptr;
  // Set if the file stores the tensor in another way. `bytes` is then only a sample of what is
  // stored, and the values come from restored() in arrangement.h, or from to_floats().
  std::shared_ptr<const Arrangement> arrangement;

  [[nodiscard]] std::size_t num_elements() const;
  // The shape in values, which differs from `shape` if there are blocks.
  [[nodiscard]] Shape value_shape() const;
  [[nodiscard]] const std::string& stored_name() const {
    return former_name.empty() ? name : former_name;
  }
  [[nodiscard]] std::size_t stored_bytes() const;

  // Throws "<file>: '<name>' <problem>". `problem` continues the sentence and ends with the remedy.
  [[noreturn]] void fail(std::string_view problem, Fault fault = Fault::kInvalidTensor) const;

  void require_dtype(std::initializer_list<DType> allowed) const;
  // Compares value_shape().
  void require_shape(
      const Shape& expected,
      std::string_view remedy = "Check that config.json belongs to these weights.") const;
  // Fails on a NaN or an infinity. Pages read on the way are released again.
  void require_finite() const;

  // Converts out.size() values of the tensor's type, which make whole blocks if it has any.
  void decode(const std::byte* stored, std::span<float> out) const;
  // All values of any numeric or block type, which must be finite. Zeros if it has no values.
  [[nodiscard]] std::vector<float> to_floats() const;

  // Drops the tensor's pages from this process's resident memory. They stay readable.
  void release() const { file->release(bytes); }
};

// A view of tensor[index], or with a `count` of tensor[index : index + count].
StoredTensor slice(const StoredTensor& tensor, std::int64_t index,
                   std::optional<std::int64_t> count = {});

}  // namespace graft
