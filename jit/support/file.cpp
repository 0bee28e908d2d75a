// Reading a file that a user named.
#include "jit/support/file.h"

#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>
#include <system_error>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {

std::string read_file(const std::string& path, std::size_t limit) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rbe"), &std::fclose);
  std::string text;
  std::array<char, BUFSIZ> block;
  while (file && text.size() <= limit) {
    const std::size_t bytes = std::fread(block.data(), 1, block.size(), file.get());
    text.append(block.data(), bytes);
    if (bytes < block.size()) break;
  }
  if (!file || std::ferror(file.get()) != 0) {
    const std::string cause = std::generic_category().message(errno);
    fail(ErrorCode::invalid_argument, "{}: cannot read the file: {}", printable(path), cause);
  }
  return text;
}

}  // namespace kiln
