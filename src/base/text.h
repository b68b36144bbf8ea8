#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace graft {

// ASCII letters only.
std::string to_lower(std::string_view text);

// Such as "1.50 GiB".
std::string format_bytes(std::size_t bytes);

// Text from a file, made fit for a one-line message: control characters and bytes that are not
// UTF-8 are escaped, and a long text is cut.
std::string printable(std::string_view text);

}  // namespace graft
