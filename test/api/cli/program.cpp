// Runs the real `kiln` program.
#include "test/api/cli/program.h"

#include <llvm/Support/Program.h>
#include <unistd.h>

namespace kiln {

std::string Program::write(std::string_view name, const std::string& text) const {
  set_file_bytes(path(name), text);
  return path(name);
}

Outcome Program::kiln(const std::vector<std::string>& arguments) const {
  std::vector<llvm::StringRef> words{KILN_PROGRAM};
  words.insert(words.end(), arguments.begin(), arguments.end());
  const std::string cache_variable = "KILN_CACHE_DIR=" + folder;
  std::vector<llvm::StringRef> variables{cache_variable};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (!text.starts_with("KILN_") || text.starts_with("KILN_NVRTC")) variables.emplace_back(text);
  }
  const std::string out = write("stdout", "");
  const std::string err = write("stderr", "");
  const int status =
      llvm::sys::ExecuteAndWait(KILN_PROGRAM, words, llvm::ArrayRef<llvm::StringRef>(variables),
                                {llvm::StringRef(), llvm::StringRef(out), llvm::StringRef(err)});
  return {status, file_bytes(out), file_bytes(err)};
}

}  // namespace kiln
