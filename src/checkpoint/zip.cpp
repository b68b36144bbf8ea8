#include "checkpoint/zip.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/byte_reader.h"

namespace graft {
namespace {

constexpr std::uint32_t kLocalHeader = 0x04034B50;
constexpr std::uint32_t kDirectoryEntry = 0x02014B50;
constexpr std::uint32_t kEndRecord = 0x06054B50;
constexpr std::uint32_t kZip64Locator = 0x07064B50;
constexpr std::uint32_t kZip64EndRecord = 0x06064B50;
constexpr std::uint16_t kZip64Field = 1;
// Stands for a size or an offset that is in the zip64 field.
constexpr std::uint32_t kTooLarge = 0xFFFFFFFF;
constexpr std::size_t kEndRecordBytes = 22;
constexpr std::size_t kLocatorBytes = 20;
constexpr std::size_t kMaxCommentBytes = 0xFFFF;

ByteReader reader_at(const FileBytes& file, std::uint64_t offset) {
  return ByteReader(file.bytes(), file.name()).skip(offset);
}

ByteReader& expect(ByteReader& reader, std::uint32_t signature) {
  if (reader.read<std::uint32_t>() != signature) reader.fail("its zip directory is damaged");
  return reader;
}

std::size_t find_end_record(const FileBytes& file) {
  const std::size_t size = file.bytes().size();
  for (std::size_t back = kEndRecordBytes;
       back <= std::min(size, kEndRecordBytes + kMaxCommentBytes); ++back) {
    if (reader_at(file, size - back).read<std::uint32_t>() == kEndRecord) return size - back;
  }
  reader_at(file, 0).fail("its zip directory is missing");
}

struct Directory {
  std::uint64_t num_entries;
  std::uint64_t offset;
};

Directory find_directory(const FileBytes& file) {
  const std::size_t end = find_end_record(file);
  if (ByteReader locator = reader_at(file, end - std::min(end, kLocatorBytes));
      locator.read<std::uint32_t>() == kZip64Locator) {
    ByteReader record = reader_at(file, locator.skip(4).read<std::uint64_t>());
    expect(record, kZip64EndRecord);
    return {record.skip(28).read<std::uint64_t>(), record.skip(8).read<std::uint64_t>()};
  }
  ByteReader record = reader_at(file, end);
  return {record.skip(10).read<std::uint16_t>(), record.skip(4).read<std::uint32_t>()};
}

// Replaces each kTooLarge in `values` from the zip64 extra field, which holds only the oversized
// values. `values` must be in that field's order.
void widen_to_zip64(ByteReader fields, std::initializer_list<std::uint64_t*> values) {
  while (fields.remaining() >= 4) {
    const auto id = fields.read<std::uint16_t>();
    const auto size_bytes = fields.read<std::uint16_t>();
    if (id == kZip64Field) break;
    fields.skip(size_bytes);
  }
  for (std::uint64_t* value : values) {
    if (*value == kTooLarge) *value = fields.read<std::uint64_t>();
  }
}

std::span<const std::byte> member_at(const FileBytes& file, std::uint64_t offset,
                                     std::uint64_t size_bytes) {
  ByteReader header = reader_at(file, offset);
  const auto name_bytes = expect(header, kLocalHeader).skip(22).read<std::uint16_t>();
  const auto field_bytes = header.read<std::uint16_t>();
  return header.skip(name_bytes).skip(field_bytes).take(size_bytes);
}

}  // namespace

std::map<std::string_view, std::span<const std::byte>> read_zip(const FileBytes& file) {
  const Directory directory = find_directory(file);
  ByteReader reader = reader_at(file, directory.offset);
  std::map<std::string_view, std::span<const std::byte>> members;
  for (std::uint64_t i = 0; i < directory.num_entries; ++i) {
    const bool is_encrypted =
        (expect(reader, kDirectoryEntry).skip(4).read<std::uint16_t>() & 1) != 0;
    const bool is_compressed = reader.read<std::uint16_t>() != 0;
    std::uint64_t stored_bytes = reader.skip(8).read<std::uint32_t>();
    std::uint64_t size_bytes = reader.read<std::uint32_t>();
    const auto name_bytes = reader.read<std::uint16_t>();
    const auto field_bytes = reader.read<std::uint16_t>();
    const auto comment_bytes = reader.read<std::uint16_t>();
    std::uint64_t offset = reader.skip(8).read<std::uint32_t>();
    const std::string_view name = reader.read_text(name_bytes);
    widen_to_zip64({reader.take(field_bytes), file.name()}, {&size_bytes, &stored_bytes, &offset});
    reader.skip(comment_bytes);
    if (is_encrypted || is_compressed) {
      throw CheckpointError(
          fmt::format("{}: '{}' is compressed or encrypted, which torch.save never does. Use the "
                      "file as it was "
                      "saved, or save it as safetensors.",
                      file.name(), printable(name)));
    }
    members[name] = member_at(file, offset, size_bytes);
  }
  return members;
}

}  // namespace graft
