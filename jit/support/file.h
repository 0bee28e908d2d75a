// Reading a file that a user named.
#pragma once

#include <cstddef>
#include <string>

namespace kiln {

// Stops soon after `limit` bytes, so that the caller can refuse a longer file, even an endless one. Throws
// Error (invalid_argument).
std::string read_file(const std::string& path, std::size_t limit);

}  // namespace kiln
