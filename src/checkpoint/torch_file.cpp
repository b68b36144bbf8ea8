#include "checkpoint/torch_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <optional>
#include <utility>

#include "base/text.h"
#include "checkpoint/byte_reader.h"
#include "checkpoint/pickle.h"
#include "checkpoint/torchao_parts.h"
#include "checkpoint/zip.h"
#include "graft/errors.h"

namespace graft {
namespace {

using Kind = Pickled::Kind;

constexpr std::size_t kMaxTorchNameBytes = 1024;
constexpr std::size_t kMaxDimensions = 8;
constexpr std::size_t kMaxAttributes = 16;
constexpr std::size_t kMaxTensors = 100'000;
constexpr std::string_view kSaveAgain = "Save it again as safetensors, with save_pretrained.";

// The format before zip files starts with this pickle, of a magic number.
constexpr std::string_view kLegacyMagic =
    "\x80\x02\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19.";

// torch's classes of storage, and the types that it saves in untyped storage instead.
constexpr auto kTorchTypes = std::to_array<std::pair<std::string_view, DType>>({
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
    {"UntypedStorage", DType::kU8},
    {"float8_e4m3fn", DType::kF8E4M3},
    {"float8_e5m2", DType::kF8E5M2},
    {"float8_e8m0fnu", DType::kF8E8M0},
});

bool is_in_package(const Pickled& global, std::string_view package) {
  return global.module.substr(0, global.module.find('.')) == package;
}

std::optional<DType> dtype_of_global(const Pickled& type) {
  for (const auto& [name, dtype] : kTorchTypes) {
    if (is_in_package(type, "torch") && type.text == name) return dtype;
  }
  return std::nullopt;
}

bool is_ordered_dict(const Pickled& global) {
  return global.module == "collections" && global.text == "OrderedDict";
}

// The arguments of `value`, if it is a call of one of torch's functions. Otherwise none.
std::span<const Pickled* const> arguments_to(std::string_view function, const Pickled& value) {
  const bool is_call = value.kind == Kind::kCall && is_in_package(*value.callee, "torch") &&
                       value.callee->text == function;
  return is_call ? value.arguments->items : std::span<const Pickled* const>();
}

// Whether a state dict could refer to `global`. An enum may be pickled as a call of getattr.
bool is_known(const Pickled& global) {
  return is_in_package(global, "torch") || is_in_package(global, "torchao") ||
         is_ordered_dict(global) || (global.module == "__builtin__" && global.text == "getattr");
}

// The dict of a tensor subclass's attributes, or null if `value` is no such tensor.
const Pickled* attributes_of(const Pickled& value) {
  const auto arguments = arguments_to("_rebuild_from_type_v2", value);
  return arguments.size() == 4 && arguments[3]->kind == Kind::kDict &&
                 arguments[3]->items.size() <= 2 * kMaxAttributes
             ? arguments[3]
             : nullptr;
}

// The class of a tensor that has attributes.
const Pickled& class_of(const Pickled& value) { return *value.arguments->items[1]; }

// Null if `dict` has no such key.
const Pickled* find_item(const Pickled& dict, std::string_view key) {
  for (std::size_t i = 1; i < dict.items.size(); i += 2) {
    if (dict.items[i - 1]->text == key) return dict.items[i];
  }
  return nullptr;
}

const Pickled* find_attribute(const Pickled& subclass, std::string_view name) {
  return find_item(*attributes_of(subclass), name);
}

std::span<const std::byte> bytes_of_text(std::string_view text) {
  return std::as_bytes(std::span(text));
}

// Whether an AffineQuantizedTensor adds its zero points after scaling. The enum's member is pickled
// as a call that ends with its value or its name.
bool has_float_domain(const Pickled& affine) {
  const Pickled* domain = find_attribute(affine, "zero_point_domain");
  if (domain == nullptr || domain->kind != Kind::kCall || domain->arguments->items.empty())
    return false;
  const Pickled& member = *domain->arguments->items.back();
  return member.integer == 2 || member.text == "FLOAT";
}

// The arguments (storage, offset, shape, strides, requires_grad, hooks[, dtype]) of a plain tensor.
std::span<const Pickled* const> arguments_of_plain(const Pickled& value) {
  const auto typed = arguments_to("_rebuild_tensor_v2", value);
  const auto untyped = arguments_to("_rebuild_tensor_v3", value);
  return typed.size() == 6 ? typed : untyped.size() == 7 ? untyped : typed.first(0);
}

// A tensor may be wrapped as a parameter.
const Pickled& without_parameter(const Pickled& value) {
  for (const char* function : {"_rebuild_parameter", "_rebuild_parameter_with_state"}) {
    if (const auto arguments = arguments_to(function, value); !arguments.empty())
      return *arguments[0];
  }
  return value;
}

// A tensor as torch has it: element i is at the sum of i[d] * strides[d] in `storage`.
struct View {
  std::span<const std::byte> storage;
  Shape strides;
};

class TorchFile {
 public:
  explicit TorchFile(const std::shared_ptr<const FileBytes>& file)
      : file_(file), copy_budget_bytes_(4 * file->bytes().size()) {}

  std::vector<StoredTensor> read() {
    constexpr std::byte kPickleStart{0x80};
    const auto bytes = file_->bytes();
    return !bytes.empty() && bytes.front() == kPickleStart ? read_legacy() : read_archive();
  }

 private:
  std::vector<StoredTensor> read_archive() {
    std::optional<std::span<const std::byte>> state;
    // Every member lies in one folder, which is named after the file as it was saved.
    for (const auto& [path, bytes] : read_zip(*file_)) {
      const std::string_view name = path.substr(path.find('/') + 1);
      constexpr std::string_view kStorages = "data/";
      if (name.starts_with(kStorages)) storages_[name.substr(kStorages.size())] = bytes;
      if (name == "data.pkl") state = bytes;
      if (name == "byteorder") {
        require_little_endian(std::ranges::equal(bytes, bytes_of_text("little")));
      }
    }
    if (!state) fail("this zip archive has no data.pkl, so torch.save did not write it");
    return read_state_dict(Pickle(state.value(), file_->name()));
  }

  // Five pickles: the magic number, a version, the machine, the state dict and the keys of its
  // storages. Each storage follows, as its number of elements and then those elements.
  std::vector<StoredTensor> read_legacy() {
    auto rest = file_->bytes();
    if (!std::ranges::equal(rest.first(std::min(rest.size(), kLegacyMagic.size())),
                            bytes_of_text(kLegacyMagic))) {
      fail("this is a bare pickle, and not what torch.save writes, even before 1.6");
    }
    rest = rest.subspan(kLegacyMagic.size());
    std::deque<Pickle> pickles;
    while (pickles.size() < 4) {
      rest = rest.subspan(pickles.emplace_back(rest, file_->name()).size_bytes());
    }
    const Pickled* order = find_item(pickles[1].root(), "little_endian");
    require_little_endian(order == nullptr || order->integer == 1);
    require_known_globals(pickles[2]);
    std::map<std::string_view, std::size_t> element_bytes;
    for (const Pickled& id : pickles[2].values()) {
      if (id.kind != Kind::kPersistentId || id.arguments->items.size() < 3) continue;
      if (const auto dtype = dtype_of_global(*id.arguments->items[1])) {
        element_bytes[id.arguments->items[2]->text] = size_of(*dtype);
      }
    }
    ByteReader reader(rest, file_->name());
    for (const Pickled* key : pickles[3].root().items) {
      const auto count = std::min<std::uint64_t>(reader.read<std::uint64_t>(), rest.size());
      if (!element_bytes.contains(key->text)) reader.fail("it lists data that no tensor uses");
      storages_[key->text] = reader.take(count * element_bytes[key->text]);
    }
    return read_state_dict(pickles[2]);
  }

  std::vector<StoredTensor> read_state_dict(const Pickle& pickle) {
    require_known_globals(pickle);
    const Pickled& root = pickle.root();
    const bool is_dict =
        root.kind == Kind::kDict || (root.kind == Kind::kCall && is_ordered_dict(*root.callee) &&
                                     root.arguments->items.empty());
    if (!is_dict || root.items.size() % 2 != 0 || root.items.size() > 2 * kMaxTensors) {
      fail("it does not hold a state dict");
    }
    std::vector<StoredTensor> tensors;
    for (std::size_t i = 0; i < root.items.size(); i += 2) {
      const Pickled& key = *root.items[i];
      if (key.kind != Kind::kText || key.text.size() > kMaxTorchNameBytes)
        fail("a key is not a name");
      const Pickled& value = without_parameter(*root.items[i + 1]);
      if (attributes_of(value) != nullptr) {
        std::ranges::move(read_subclass(key.text, value), std::back_inserter(tensors));
      } else {
        tensors.push_back(read_tensor(key.text, value));
      }
    }
    return tensors;
  }

  // The parts of one of torchao's tensors. An AffineQuantizedTensor keeps them in an inner tensor,
  // and is itself inside another if activations are quantized too.
  std::vector<StoredTensor> read_subclass(std::string_view name, const Pickled& value) {
    const StoredTensor whole{.name = std::string(name), .file = file_};
    const Pickled* affine = &value;
    if (class_of(value).text == "LinearActivationQuantizedTensor") {
      affine = find_attribute(value, "original_weight_tensor");
      require(affine != nullptr && attributes_of(*affine) != nullptr, whole);
    }
    const Pickled* holder = find_attribute(*affine, "tensor_impl");
    if (holder == nullptr) holder = affine;
    require(attributes_of(*holder) != nullptr && is_in_package(class_of(*holder), "torchao"),
            whole);

    const TorchaoTensor subclass{whole.name, class_of(*holder).text};
    const std::vector<const Pickled*>& attributes = attributes_of(*holder)->items;
    std::vector<StoredTensor> parts;
    for (std::size_t i = 1; i < attributes.size(); i += 2) {
      const Pickled& attribute = without_parameter(*attributes[i]);
      if (arguments_of_plain(attribute).empty()) continue;
      subclass.name_part(attributes[i - 1]->text.substr(0, kMaxTorchNameBytes),
                         parts.emplace_back(read_tensor(name, attribute)));
    }
    if (parts.empty()) subclass.name_part("", parts.emplace_back(whole));
    require(!parts.front().bytes.empty(), whole);
    if (holder != affine) shape_as_grids(*affine, *holder, parts);
    return parts;
  }

  // An AffineQuantizedTensor's scales and zero points may have lost their dimensions of size 1.
  static void shape_as_grids(const Pickled& affine, const Pickled& holder,
                             std::vector<StoredTensor>& parts) {
    const StoredTensor& codes = parts.front();
    const Pickled* block = find_attribute(affine, "block_size");
    const Pickled* is_transposed = find_attribute(holder, "transposed");
    require(block != nullptr && (is_transposed == nullptr || is_transposed->integer == 0), codes);
    require(!has_float_domain(affine), codes,
            "has float zero points, which graft does not read in this class");
    // A torch.Size is a call, with the tuple as its argument.
    const auto size = arguments_to("Size", *block);
    Shape grid = read_counts(size.empty() ? *block : *size[0], codes);
    require(grid.size() == codes.shape.size() && std::ranges::count(grid, 0) == 0, codes);
    std::size_t num_blocks = 1;
    for (std::size_t d = 0; d < grid.size(); ++d) num_blocks *= grid[d] = codes.shape[d] / grid[d];
    for (StoredTensor& part : std::span(parts).subspan(1)) {
      require(part.num_elements() == num_blocks, part, "does not have a value for each block");
      part.shape = grid;
    }
  }

  void require_known_globals(const Pickle& pickle) const {
    for (const Pickled& value : pickle.values()) {
      if (value.kind != Kind::kGlobal || is_known(value)) continue;
      fail(fmt::format(
          "its pickle refers to '{}.{}', but graft reads only tensors, and runs no code",
          printable(value.module), printable(value.text)));
    }
  }

  void require_little_endian(bool is_little) const {
    if (!is_little) fail("it was saved on a big-endian machine");
  }

  [[noreturn]] void fail(std::string_view cause) const {
    throw CheckpointError(fmt::format("{}: {}. {}", file_->name(), cause, kSaveAgain));
  }

  static void require(bool is_valid, const StoredTensor& tensor,
                      std::string_view problem = "is not a plain tensor") {
    if (!is_valid) tensor.fail(fmt::format("{}. {}", problem, kSaveAgain));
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

  // The id is ("storage", type, key, device, size), and before zip files had a sixth item, None.
  // Sets the tensor's type.
  std::span<const std::byte> find_storage(const Pickled& id, StoredTensor& tensor) const {
    require(id.kind == Kind::kPersistentId, tensor);
    const std::vector<const Pickled*>& items = id.arguments->items;
    require(items.size() == 5 || (items.size() == 6 && items[5]->kind == Kind::kOther), tensor);
    const auto storage = storages_.find(items[2]->text);
    require(storage != storages_.end(), tensor, "has no data in the file");
    tensor.dtype = read_dtype(*items[1], tensor);
    return storage->second;
  }

  static DType read_dtype(const Pickled& type, const StoredTensor& tensor) {
    const std::optional<DType> dtype = dtype_of_global(type);
    if (!dtype) {
      tensor.fail(fmt::format("has the type {}, which graft does not read. Use another copy.",
                              printable(type.text)));
    }
    return dtype.value();
  }

  StoredTensor read_tensor(std::string_view name, const Pickled& value) {
    StoredTensor tensor{.name = std::string(name), .file = file_};
    const auto arguments = arguments_of_plain(value);
    require(!arguments.empty(), tensor);
    const View view{find_storage(*arguments[0], tensor), read_counts(*arguments[3], tensor)};
    if (arguments.size() == 7) tensor.dtype = read_dtype(*arguments[6], tensor);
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
    const std::size_t cols = tensor.shape.back();
    for (std::size_t row = 0; row < count / cols; ++row) {
      std::size_t source = 0;
      for (std::size_t d = tensor.shape.size() - 1, rest = row; d-- > 0; rest /= tensor.shape[d]) {
        source += rest % tensor.shape[d] * view.strides[d];
      }
      for (std::size_t col = 0; col < cols; ++col, source += view.strides.back()) {
        std::copy_n(&view.storage[source * width], width, &bytes[(row * cols + col) * width]);
      }
    }
    tensor.file = FileBytes::adopt(file_->name(), std::move(bytes));
    tensor.bytes = tensor.file->bytes();
  }

  std::shared_ptr<const FileBytes> file_;
  std::map<std::string_view, std::span<const std::byte>> storages_;  // by key
  std::size_t copy_budget_bytes_;
};

}  // namespace

std::vector<StoredTensor> read_torch_file(const std::shared_ptr<const FileBytes>& file) {
  return TorchFile(file).read();
}

}  // namespace graft
