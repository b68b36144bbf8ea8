#include "checkpoint/gguf/file.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "base/arithmetic.h"
#include "base/text.h"
#include "checkpoint/byte_reader.h"

namespace graft {
namespace gguf {
namespace {

using Type = GgufValue::Type;

// All are far above any published file's.
constexpr std::uint64_t kMaxKeys = 1 << 12;
constexpr std::uint64_t kMaxEntries = 1 << 17;
constexpr std::size_t kMaxNameBytes = 1 << 10;
constexpr std::size_t kMaxSettingItems = 1 << 13;
constexpr std::size_t kMaxGroupItems = 1 << 17;
constexpr std::uint32_t kMaxAxes = 4;

// By Type. A text takes at least the 8 bytes of its length.
constexpr std::array<std::size_t, 13> kItemBytes = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

constexpr auto kFloatTypes = std::to_array<std::pair<std::uint32_t, DType>>(
    {{0, DType::kF32}, {1, DType::kF16}, {30, DType::kBF16}});

constexpr auto kUnreadTypes = std::to_array<std::pair<std::uint32_t, std::string_view>>({
    {9, "Q8_1"},      {15, "Q8_K"},     {16, "IQ2_XXS"}, {17, "IQ2_XS"}, {18, "IQ3_XXS"},
    {19, "IQ1_S"},    {21, "IQ3_S"},    {22, "IQ2_S"},   {24, "I8"},     {25, "I16"},
    {26, "I32"},      {27, "I64"},      {28, "F64"},     {29, "IQ1_M"},  {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"}, {33, "Q4_0_8_8"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {40, "NVFP4"},
    {41, "Q1_0"},     {42, "Q2_0"},     {43, "F8_E4M3"},
});

// Reads a header from its start. Errors name the part that was being read.
class HeaderReader {
 public:
  explicit HeaderReader(const FileBytes& file) : file_(file) {}

  [[nodiscard]] std::size_t offset() const { return offset_; }
  void enter(std::string_view kind, std::string_view name = "") {
    part_ = name.empty() ? std::string(kind) : fmt::format("{} '{}'", kind, printable(name));
  }

  [[noreturn]] void fail(std::string_view cause, Fault fault) const {
    throw CheckpointError(fault, file_.name(), fmt::format("{}: {}", file_.name(), cause));
  }
  [[noreturn]] void fail_corrupt(std::string_view problem) const {
    fail(fmt::format("{} {}. The file is corrupt; download it again.", part_, problem),
         Fault::kCorruptFile);
  }

  void require_room(std::uint64_t count, std::size_t item_bytes, std::string_view items) const {
    const std::size_t left = file_.bytes().size() - offset_;
    if (count <= left / item_bytes) return;
    fail(fmt::format("{} needs {} {}, but the file ends {} bytes later. It is truncated or "
                     "corrupt; download it again.",
                     part_, count, items, left),
         Fault::kTruncatedFile);
  }

  std::span<const std::byte> take(std::uint64_t size_bytes) {
    require_room(size_bytes, 1, "more bytes");
    offset_ += size_bytes;
    return file_.bytes().subspan(offset_ - size_bytes, size_bytes);
  }

  template <class T>
  T read() {
    return load_unaligned<T>(take(sizeof(T)).data());
  }

  std::string read_name() {
    const auto bytes = take(read<std::uint64_t>());
    if (bytes.empty() || bytes.size() > kMaxNameBytes) {
      fail_corrupt(fmt::format("has a name of {} bytes", bytes.size()));
    }
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }

  // Each of the items takes at least `item_bytes`.
  std::uint64_t read_count(std::uint64_t most, std::size_t item_bytes, std::string_view items) {
    const auto count = read<std::uint64_t>();
    require_room(count, item_bytes, items);
    if (count > most) fail_corrupt(fmt::format("lists {} {}, which no model has", count, items));
    return count;
  }

  GgufValue read_value() {
    GgufValue value{.type = read_type()};
    if (value.type == Type::kArray) {
      value = {.type = read_type(), .is_array = true, .count = read<std::uint64_t>()};
      if (value.type == Type::kArray) fail_corrupt("is an array of arrays");
    }
    const std::size_t item_bytes = kItemBytes[static_cast<int>(value.type)];
    require_room(value.count, item_bytes, value.is_array ? "items" : "value");
    const std::size_t start = offset_;
    if (value.type == Type::kText) {
      for (std::size_t i = 0; i < value.count; ++i) take(read<std::uint64_t>());
    } else {
      take(value.count * item_bytes);
    }
    value.bytes = file_.bytes().subspan(start, offset_ - start);
    return value;
  }

  void read_magic_and_version() {
    if (!std::ranges::equal(take(4), std::as_bytes(std::span(std::string_view("GGUF"))))) {
      fail(
          "it does not begin with 'GGUF', so it is not a GGUF file. Give a .gguf file, or the "
          "folder that holds config.json.",
          Fault::kCorruptFile);
    }
    const auto version = read<std::uint32_t>();
    if (version == 2 || version == 3) return;
    const bool is_big_endian = version != 0 && (version & 0xFFFFFF) == 0;
    fail(is_big_endian
             ? "it is a big-endian GGUF file. Use the little-endian one."
             : fmt::format("it is of GGUF version {}, but graft reads versions 2 and 3. Convert "
                           "the model again with llama.cpp.",
                           version),
         Fault::kUnsupported);
  }

 private:
  Type read_type() {
    const auto type = read<std::uint32_t>();
    if (type >= kItemBytes.size()) fail_corrupt(fmt::format("has the unknown type {}", type));
    return static_cast<Type>(type);
  }

  const FileBytes& file_;
  std::size_t offset_ = 0;
  std::string part_ = "the GGUF header";
};

template <class T>
std::vector<double> numbers_of(std::span<const std::byte> bytes) {
  std::vector<double> numbers(bytes.size() / sizeof(T));
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    numbers[i] = static_cast<double>(load_unaligned<T>(&bytes[i * sizeof(T)]));
  }
  return numbers;
}

Json json_of_number(double number, const GgufValue& value) {
  if (value.type == Type::kBool && !value.is_array) return number != 0;
  if (!std::isfinite(number)) return fmt::format("{}", number);
  if (value.type == Type::kF32) {
    // The shortest decimal that rounds to the float is most likely what the config said.
    const std::string text = fmt::format("{}", static_cast<float>(number));
    std::from_chars(text.data(), text.data() + text.size(), number);
  }
  const bool is_whole = number == std::floor(number) && std::abs(number) < 0x1p53;
  return is_whole ? Json(static_cast<std::int64_t>(number)) : Json(number);
}

// `num_items` counts those of the group's arrays so far.
Json json_of(const GgufValue& value, std::size_t& num_items) {
  if (value.is_array) {
    if (value.count > std::min(kMaxSettingItems, kMaxGroupItems - num_items)) {
      return fmt::format("an array of {} items", value.count);
    }
    num_items += value.count;
  }
  Json items = Json::array();
  for (const std::string_view text : value.texts()) items.emplace_back(text);
  for (const double number : value.numbers()) items.push_back(json_of_number(number, value));
  return value.is_array ? items : items.front();
}

void set_type(std::uint32_t type, StoredTensor& tensor) {
  for (const auto& [number, dtype] : kFloatTypes) {
    if (number != type) continue;
    tensor.dtype = dtype;
    return;
  }
  std::vector<std::string_view> known;
  for (const BlockScheme& scheme : block_schemes()) {
    if (!scheme.is_in_gguf()) continue;
    known.push_back(scheme.name);
    if (static_cast<std::uint32_t>(scheme.type) != type) continue;
    tensor.dtype = DType::kU8;
    tensor.blocks = &scheme;
    return;
  }
  std::string name = fmt::format("number {}", type);
  for (const auto& [number, text] : kUnreadTypes) {
    if (number == type) name = text;
  }
  tensor.fail(fmt::format("has type {}, which graft does not read. Use a file of the types {}, "
                          "F16, BF16 and F32, such as Q4_K_M.",
                          name, fmt::join(known, ", ")),
              Fault::kUnsupported);
}

[[noreturn]] void fail_corrupt(const StoredTensor& tensor, std::string_view problem) {
  tensor.fail(fmt::format("{}. The file is corrupt; download it again.", problem),
              Fault::kCorruptFile);
}

}  // namespace
}  // namespace gguf

std::vector<std::string_view> GgufValue::texts() const {
  if (type != Type::kText) return {};
  ByteReader reader(bytes, "GGUF metadata");
  std::vector<std::string_view> texts(count);
  for (std::string_view& text : texts) text = reader.read_text(reader.read<std::uint64_t>());
  return texts;
}

std::vector<double> GgufValue::numbers() const {
  using gguf::numbers_of;
  using Read = std::vector<double> (*)(std::span<const std::byte>);
  constexpr std::array<Read, 13> kReaders = {numbers_of<std::uint8_t>,
                                             numbers_of<std::int8_t>,
                                             numbers_of<std::uint16_t>,
                                             numbers_of<std::int16_t>,
                                             numbers_of<std::uint32_t>,
                                             numbers_of<std::int32_t>,
                                             numbers_of<float>,
                                             numbers_of<std::uint8_t>,
                                             nullptr,
                                             nullptr,
                                             numbers_of<std::uint64_t>,
                                             numbers_of<std::int64_t>,
                                             numbers_of<double>};
  const Read read = kReaders[static_cast<int>(type)];
  return read != nullptr ? read(bytes) : std::vector<double>();
}

GgufFile::GgufFile(std::shared_ptr<const FileBytes> file) : file_(std::move(file)) {
  gguf::HeaderReader reader(*file_);
  reader.read_magic_and_version();
  const std::uint64_t num_entries = reader.read_count(gguf::kMaxEntries, 25, "tensors");
  const std::uint64_t num_keys = reader.read_count(gguf::kMaxKeys, 14, "metadata keys");
  for (std::uint64_t i = 0; i < num_keys; ++i) {
    reader.enter(fmt::format("metadata key {} of {}", i + 1, num_keys));
    const std::string key = reader.read_name();
    reader.enter("metadata key", key);
    if (!metadata_.emplace(key, reader.read_value()).second) reader.fail_corrupt("appears twice");
  }
  std::set<std::string> names;
  for (std::uint64_t i = 0; i < num_entries; ++i) {
    reader.enter(fmt::format("tensor {} of {}", i + 1, num_entries));
    Entry& entry = entries_.emplace_back(Entry{reader.read_name()});
    reader.enter("tensor", entry.name);
    if (!names.insert(entry.name).second) reader.fail_corrupt("appears twice");
    const auto num_axes = reader.read<std::uint32_t>();
    if (num_axes > gguf::kMaxAxes) reader.fail_corrupt(fmt::format("has {} axes", num_axes));
    entry.extents.resize(num_axes);
    for (std::uint64_t& extent : entry.extents) extent = reader.read<std::uint64_t>();
    entry.type = reader.read<std::uint32_t>();
    entry.offset = reader.read<std::uint64_t>();
  }
  if (const auto found = metadata_.find("general.alignment"); found != metadata_.end()) {
    const GgufValue& value = found->second;
    const bool is_valid = value.type == GgufValue::Type::kU32 && !value.is_array;
    alignment_ = is_valid ? load_unaligned<std::uint32_t>(value.bytes.data()) : 0;
    reader.enter("metadata key", found->first);
    if (!std::has_single_bit(alignment_)) reader.fail_corrupt("is not a 32-bit power of two");
  }
  data_offset_ = round_up(reader.offset(), alignment_);
}

Config GgufFile::settings(std::string_view group) const {
  const std::string prefix = fmt::format("{}.", group);
  Json object = Json::object();
  std::size_t num_items = 0;
  for (auto entry = metadata_.lower_bound(prefix);
       entry != metadata_.end() && entry->first.starts_with(prefix); ++entry) {
    object[entry->first.substr(prefix.size())] = gguf::json_of(entry->second, num_items);
  }
  Json root;
  root[std::string(group)] = std::move(object);
  const std::string text = root.dump(-1, ' ', false, Json::error_handler_t::replace);
  return Config::parse(text, name()).children().front().second;
}

StoredTensor GgufFile::locate(const Entry& entry) const {
  StoredTensor tensor{.name = entry.name, .file = file_};
  gguf::set_type(entry.type, tensor);
  std::vector<std::uint64_t> extents = entry.extents;
  if (const BlockScheme* scheme = tensor.blocks) {
    const std::uint64_t cols = extents.empty() ? 1 : extents.front();
    if (cols % scheme->block_cols != 0) {
      gguf::fail_corrupt(tensor, fmt::format("has rows of {} values, which do not fill {}'s blocks "
                                             "of {}",
                                             cols, scheme->name, scheme->block_cols));
    }
    if (__builtin_mul_overflow(cols / scheme->block_cols, scheme->block_bytes, &extents.front())) {
      extents.front() = 0;
    }
  }
  auto size_bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  for (const std::uint64_t extent : extents) {
    if (extent == 0 || __builtin_mul_overflow(size_bytes, extent, &size_bytes)) {
      gguf::fail_corrupt(tensor,
                         fmt::format("has the extents [{}], whose product is 0 or overflows",
                                     fmt::join(entry.extents, ", ")));
    }
    tensor.shape.insert(tensor.shape.begin(), static_cast<std::int64_t>(extent));
  }
  if (entry.offset % alignment_ != 0) {
    gguf::fail_corrupt(tensor, fmt::format("is at offset {}, which is not aligned to {} bytes",
                                           entry.offset, alignment_));
  }
  const auto data = file_->bytes().subspan(std::min(data_offset_, file_->bytes().size()));
  if (entry.offset > data.size() || std::cmp_greater(size_bytes, data.size() - entry.offset)) {
    tensor.fail(fmt::format("takes {} bytes at offset {}, but the file has only {} bytes of data. "
                            "It is truncated or corrupt; download it again.",
                            size_bytes, entry.offset, data.size()),
                Fault::kTruncatedFile);
  }
  tensor.bytes = data.subspan(entry.offset, size_bytes);
  return tensor;
}

std::vector<StoredTensor> GgufFile::tensors() const {
  std::vector<StoredTensor> tensors;
  tensors.reserve(entries_.size());
  for (const Entry& entry : entries_) tensors.push_back(locate(entry));
  std::ranges::sort(tensors, {}, [](const StoredTensor& each) { return each.bytes.data(); });
  for (std::size_t i = 1; i < tensors.size(); ++i) {
    const StoredTensor& before = tensors[i - 1];
    if (before.bytes.data() + before.bytes.size() <= tensors[i].bytes.data()) continue;
    gguf::fail_corrupt(tensors[i], fmt::format("overlaps '{}'", printable(before.name)));
  }
  return tensors;
}

}  // namespace graft
