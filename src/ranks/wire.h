#pragma once

#include <cereal/archives/binary.hpp>
#include <cereal/types/array.hpp>
#include <cereal/types/map.hpp>
#include <cereal/types/memory.hpp>
#include <cereal/types/optional.hpp>
#include <cereal/types/string.hpp>
#include <cereal/types/utility.hpp>
#include <cereal/types/vector.hpp>
#include <concepts>
#include <filesystem>
#include <sstream>
#include <string>
#include <utility>

#include "base/digest.h"
#include "graft/engine.h"

// Serialization between processes. Both ends must be the same build of graft.

// Defines serialize() for an aggregate. It fails to compile unless the list has one name for each
// of the type's members.
#define GRAFT_MEMBERS(Type, ...)                  \
  template <class Archive>                        \
  void serialize(Archive& archive, Type& value) { \
    auto& [__VA_ARGS__] = value;                  \
    archive(__VA_ARGS__);                         \
  }

namespace cereal {

// These are templates so that a std::string does not match them by converting to a path.
template <class Archive, std::same_as<std::filesystem::path> Path>
void save(Archive& archive, const Path& path) {
  archive(path.native());
}

template <class Archive, std::same_as<std::filesystem::path> Path>
void load(Archive& archive, Path& path) {
  std::string text;
  archive(text);
  path = text;
}

}  // namespace cereal

namespace graft {

template <class... Values>
std::string pack(const Values&... values) {
  std::ostringstream stream;
  cereal::BinaryOutputArchive{stream}(values...);
  return std::move(stream).str();
}

// Reads back what pack() wrote, in order.
class Unpacker {
 public:
  explicit Unpacker(std::string bytes) : stream_(std::move(bytes)), archive_(stream_) {}

  template <class Value>
  Value next() {
    Value value{};
    archive_(value);
    return value;
  }

 private:
  std::istringstream stream_;
  cereal::BinaryInputArchive archive_;
};

template <class Archive>
void serialize(Archive& archive, EngineOptions& options) {
#define GRAFT_OPTION(Type, name, default_value, help) archive(options.name);
#include "graft/engine_options.inc"
#undef GRAFT_OPTION
}

GRAFT_MEMBERS(Digest, low, high)
GRAFT_MEMBERS(ImageTokens, marker, feature_token, feature_token_id, placeholder)
GRAFT_MEMBERS(ImageInfo, text, num_tokens)
GRAFT_MEMBERS(ChannelScales, verdict, summary, checkpoint, by_module)
GRAFT_MEMBERS(MixMember, folder, weight, scales, version)

}  // namespace graft
