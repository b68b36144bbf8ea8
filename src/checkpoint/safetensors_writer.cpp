#include "checkpoint/safetensors_writer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/digest.h"
#include "checkpoint/byte_reader.h"
#include "graft/errors.h"

namespace graft {

namespace fs = std::filesystem;

void write_file(const fs::path& file, std::span<const std::span<const std::byte>> pieces) {
  const fs::path staged = fmt::format("{}.{:016x}.tmp", file.string(), Digest::random().low);
  std::ofstream stream(staged, std::ios::binary);
  for (const auto piece : pieces) {
    stream.write(reinterpret_cast<const char*>(piece.data()), std::ssize(piece));
  }
  if (stream) stream.close();
  std::error_code error(errno, std::generic_category());
  if (stream) fs::rename(staged, file, error);
  if (stream && !error) return;
  const std::string cause = error.message();
  fs::remove(staged, error);
  throw CheckpointError(fmt::format(
      "{}: cannot write the file: {}. Check the folder, its permissions and the free space.",
      file.string(), cause));
}

void write_safetensors(const fs::path& file, std::vector<StoredTensor> tensors,
                       const Metadata& metadata) {
  // The widest type first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const StoredTensor& tensor) { return size_of(tensor.dtype); });
  nlohmann::json header = nlohmann::json::object();
  for (const auto& [key, value] : metadata) header["__metadata__"][key] = value;
  std::size_t offset = 0;
  for (const StoredTensor& tensor : tensors) {
    header[tensor.name] = {{"dtype", name_of(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, offset + tensor.bytes.size()}}};
    offset += tensor.bytes.size();
  }
  std::string text = header.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  text.resize(round_up(text.size(), 8), ' ');
  const std::uint64_t length = text.size();
  std::vector<std::span<const std::byte>> pieces = {std::as_bytes(std::span(&length, 1)),
                                                    std::as_bytes(std::span(text))};
  for (const StoredTensor& tensor : tensors) pieces.push_back(tensor.bytes);
  write_file(file, pieces);
}

Metadata read_metadata(const FileBytes& file) {
  ByteReader reader(file.bytes(), file.name());
  const auto header = nlohmann::json::parse(reader.read_text(reader.read<std::uint64_t>()));
  const auto entries = header.find("__metadata__");
  Metadata metadata;
  if (entries == header.end()) return metadata;
  for (const auto& item : entries->items()) {
    if (item.value().is_string()) metadata[item.key()] = item.value().get<std::string>();
  }
  return metadata;
}

}  // namespace graft
