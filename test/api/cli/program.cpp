// Runs the real `kiln` program.
#include "test/api/cli/program.h"

#include <doctest/doctest.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Program.h>
#include <unistd.h>

#include <fstream>
#include <iterator>

namespace kiln {
namespace {

std::string contents(const std::string& path) {
  std::ifstream file(path);
  return {std::istreambuf_iterator<char>(file), {}};
}

}  // namespace

Program::Program() {
  llvm::SmallString<128> folder;
  REQUIRE_FALSE(llvm::sys::fs::createUniqueDirectory("kiln-cli", folder));
  folder_ = folder.str();
}

Program::~Program() { llvm::sys::fs::remove_directories(folder_); }

std::string Program::write(std::string_view name, std::string_view text) const {
  std::ofstream(path(name)) << text;
  return path(name);
}

Outcome Program::kiln(const std::vector<std::string>& arguments) const {
  std::vector<llvm::StringRef> words{KILN_PROGRAM};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const std::string cache_variable = "KILN_CACHE_DIR=" + cache();
  std::vector<llvm::StringRef> variables{cache_variable};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (!text.starts_with("KILN_") || text.starts_with("KILN_NVRTC")) variables.emplace_back(text);
  }
  const std::string out = write("stdout", "");
  const std::string err = write("stderr", "");
  const llvm::Optional<llvm::StringRef> streams[] = {llvm::StringRef(), llvm::StringRef(out),
                                                     llvm::StringRef(err)};
  const int status =
      llvm::sys::ExecuteAndWait(KILN_PROGRAM, words, llvm::ArrayRef<llvm::StringRef>(variables), streams);
  return {status, contents(out), contents(err)};
}

}  // namespace kiln
