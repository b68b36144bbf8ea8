#include "checkpoint/torch_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/pickle.h"
#include "checkpoint/zip.h"
#include "graft/errors.h"

namespace graft {
namespace {

using Kind = Pickled::Kind;

constexpr std::size_t kMaxTorchNameBytes = 1024;
constexpr std::size_t kMaxDimensions = 8;
constexpr std::size_t kMaxTensors = 100'000;
constexpr std::string_view kSaveAgain = "Save it again as safetensors, with save_pretrained.";

constexpr std::array<std::pair<std::string_view, DType>, 10> kStorages = {{
    {"FloatStorage", DType::kF32},
    {"HalfStorage", DType::kF16},
    {"BFloat16Storage", DType::kBF16},
    {"DoubleStorage", DType::kF64},
    {"LongStorage", DType::kI64},
    {"IntStorage", DType::kI32},
    {"ShortStorage", DType::kI16},
    {"CharStorage", DType::kI8},
    {"ByteStorage", DType::kU8},
    {"BoolStorage", DType::kBool},
}};

std::optional<DType> dtype_of_storage(const Pickled& type) {
  for (const auto& [name, dtype] : kStorages) {
    if (type.module == "torch" && type.text == name) return dtype;
  }
  return std::nullopt;
}

bool is_ordered_dict(const Pickled& global) {
  return global.module == "collections" && global.text == "OrderedDict";
}

bool is_rebuild(const Pickled& global, std::string_view name) {
  return global.module == "torch._utils" && global.text == name;
}

bool is_known(const Pickled& global) {
  return dtype_of_storage(global) || is_ordered_dict(global) ||
         is_rebuild(global, "_rebuild_tensor_v2") || is_rebuild(global, "_rebuild_parameter");
}

// A tensor as torch has it: element i is at the sum of i[d] * strides[d] in `storage`.
struct View {
  std::span<const std::byte> storage;
  Shape strides;
};

class TorchFile {
 public:
  explicit TorchFile(const std::shared_ptr<const FileBytes>& file)
      : file_(file), members_(read_zip(*file)), copy_budget_bytes_(4 * file->bytes().size()) {
    // Every member lies in one folder, which is named after the file as it was saved.
    if (!members_.empty())
      folder_ = members_.begin()->first.substr(0, members_.begin()->first.find('/'));
  }

  std::vector<StoredTensor> read() {
    if (const auto order = member("byteorder");
        order &&
        !std::ranges::equal(*order, std::as_bytes(std::span(std::string_view("little"))))) {
      fail("it was saved on a big-endian machine");
    }
    const auto bytes = member("data.pkl");
    if (!bytes) fail("this zip archive has no data.pkl, so torch.save did not write it");
    const Pickle pickle(*bytes, file_->name());
    for (const Pickled& value : pickle.values()) {
      if (value.kind != Kind::kGlobal || is_known(value)) continue;
      fail(fmt::format(
          "its pickle refers to '{}.{}', but graft reads only plain tensors, and runs no code",
          printable(value.module), printable(value.text)));
    }
    const Pickled& root = pickle.root();
    const bool is_dict =
        root.kind == Kind::kDict || (root.kind == Kind::kCall && is_ordered_dict(*root.callee) &&
                                     root.arguments->items.empty());
    if (!is_dict || root.items.size() % 2 != 0 || root.items.size() > 2 * kMaxTensors) {
      fail("it does not hold a state dict");
    }
    std::vector<StoredTensor> tensors;
    for (std::size_t i = 0; i < root.items.size(); i += 2) {
      tensors.push_back(read_tensor(*root.items[i], *root.items[i + 1]));
    }
    return tensors;
  }

 private:
  [[noreturn]] void fail(std::string_view cause) const {
    throw CheckpointError(fmt::format("{}: {}. {}", file_->name(), cause, kSaveAgain));
  }

  static void require(bool is_valid, const StoredTensor& tensor,
                      std::string_view problem = "is not a plain tensor") {
    if (!is_valid) tensor.fail(fmt::format("{}. {}", problem, kSaveAgain));
  }

  [[nodiscard]] std::optional<std::span<const std::byte>> member(std::string_view name) const {
    const auto found = members_.find(fmt::format("{}/{}", folder_, name));
    return found == members_.end() ? std::nullopt : std::optional(found->second);
  }

  static std::int64_t read_count(const Pickled& value, const StoredTensor& tensor) {
    require(value.kind == Kind::kInteger && value.integer >= 0, tensor);
    return value.integer;
  }

  static Shape read_counts(const Pickled& value, const StoredTensor& tensor) {
    require(value.kind == Kind::kSequence && value.items.size() <= kMaxDimensions, tensor);
    Shape counts;
    for (const Pickled* item : value.items) counts.push_back(read_count(*item, tensor));
    return counts;
  }

  // The id is ("storage", type, key, device, size). Sets the tensor's type.
  std::span<const std::byte> find_storage(const Pickled& id, StoredTensor& tensor) const {
    require(id.kind == Kind::kPersistentId && id.arguments->items.size() == 5, tensor);
    const auto dtype = dtype_of_storage(*id.arguments->items[1]);
    const std::string_view key = id.arguments->items[2]->text.substr(0, kMaxTorchNameBytes);
    const auto storage = member(fmt::format("data/{}", key));
    require(dtype && storage, tensor, "has no data in the file");
    tensor.dtype = dtype.value();
    return storage.value();
  }

  // `value` is _rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks), which may
  // be the first argument of _rebuild_parameter.
  StoredTensor read_tensor(const Pickled& key, const Pickled& value) {
    if (key.kind != Kind::kText || key.text.size() > kMaxTorchNameBytes)
      fail("a key is not a name");
    StoredTensor tensor{.name = std::string(key.text), .file = file_};
    const Pickled* call = &value;
    if (call->kind == Kind::kCall && is_rebuild(*call->callee, "_rebuild_parameter")) {
      require(!call->arguments->items.empty(), tensor);
      call = call->arguments->items.front();
    }
    require(call->kind == Kind::kCall && is_rebuild(*call->callee, "_rebuild_tensor_v2") &&
                call->arguments->items.size() == 6,
            tensor);
    const std::vector<const Pickled*>& arguments = call->arguments->items;
    const View view{find_storage(*arguments[0], tensor), read_counts(*arguments[3], tensor)};
    tensor.shape = read_counts(*arguments[2], tensor);
    require(tensor.shape.size() == view.strides.size(), tensor);
    if (std::ranges::count(tensor.shape, 0) == 0) {
      locate(tensor, view, read_count(*arguments[1], tensor));
    }
    return tensor;
  }

  void locate(StoredTensor& tensor, const View& view, std::int64_t first) {
    std::int64_t count = 1;
    std::int64_t last = first;
    bool overflows = false;
    bool is_row_major = true;
    for (std::size_t d = tensor.shape.size(); d-- > 0;) {
      is_row_major &= tensor.shape[d] == 1 || view.strides[d] == count;
      std::int64_t last_offset = 0;
      overflows |= __builtin_mul_overflow(tensor.shape[d] - 1, view.strides[d], &last_offset) ||
                   __builtin_add_overflow(last, last_offset, &last) ||
                   __builtin_mul_overflow(count, tensor.shape[d], &count);
    }
    const std::size_t width = size_of(tensor.dtype);
    require(!overflows && std::cmp_less(last, view.storage.size() / width), tensor,
            "reaches past the end of its data");
    if (is_row_major) {
      tensor.bytes = view.storage.subspan(first * width, count * width);
    } else {
      gather(tensor, {view.storage.subspan(first * width), view.strides}, count);
    }
  }

  // Copies a strided view into row-major order. A view can repeat elements and so be far larger
  // than the file, so the total size of the copies is limited.
  void gather(StoredTensor& tensor, const View& view, std::size_t count) {
    const std::size_t width = size_of(tensor.dtype);
    require(count <= copy_budget_bytes_ / width, tensor, "is a view much larger than the file");
    copy_budget_bytes_ -= count * width;
    std::vector<std::byte> bytes(count * width);
    for (std::size_t i = 0; i < count; ++i) {
      std::size_t source = 0;
      for (std::size_t d = tensor.shape.size(), rest = i; d-- > 0; rest /= tensor.shape[d]) {
        source += rest % tensor.shape[d] * view.strides[d];
      }
      std::copy_n(&view.storage[source * width], width, &bytes[i * width]);
    }
    tensor.file = FileBytes::adopt(file_->name(), std::move(bytes));
    tensor.bytes = tensor.file->bytes();
  }

  std::shared_ptr<const FileBytes> file_;
  std::map<std::string_view, std::span<const std::byte>> members_;
  std::string_view folder_;
  std::size_t copy_budget_bytes_;
};

}  // namespace

std::vector<StoredTensor> read_torch_file(const std::shared_ptr<const FileBytes>& file) {
  constexpr std::byte kPickleStart{0x80};
  if (!file->bytes().empty() && file->bytes().front() == kPickleStart) {
    throw CheckpointError(fmt::format(
        "{}: this is a bare pickle, as PyTorch wrote before 1.6, which graft does not read. {}",
        file->name(), kSaveAgain));
  }
  return TorchFile(file).read();
}

}  // namespace graft
