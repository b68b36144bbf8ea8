#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace graft {

// Keeps keys in file order, since the first of several matching patterns wins. Include
// <nlohmann/json.hpp> only where a value is inspected: it is slow to compile.
using Json = nlohmann::ordered_json;

// Parses an object as Python writes and reads it: a byte-order mark is skipped, and NaN and
// Infinity are accepted (as strings). Throws CheckpointError, naming `file_name`.
Json parse_json_object(std::string_view text, std::string_view file_name);

}  // namespace graft
