// The store's settings from the environment. An empty variable counts as unset.
#include "cache/settings.h"

#include <llvm/ADT/SmallString.h>
#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Path.h>

#include <cmath>
#include <cstdlib>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

constexpr std::int64_t default_max_bytes = std::int64_t{4} << 30;

llvm::StringRef variable(const char* name) { return std::getenv(name); }

std::int64_t parse_size(llvm::StringRef text) {
  const std::string lowered = text.trim().lower();
  llvm::StringRef digits = lowered;
  digits.consume_back("b");
  digits.consume_back("i");
  int shift = 0;
  if (const std::size_t unit = llvm::StringRef("kmgt").find(digits.empty() ? ' ' : digits.back());
      unit != llvm::StringRef::npos) {
    shift = 10 * static_cast<int>(unit + 1);
    digits = digits.drop_back();
  }
  double count = 0;
  const bool is_number = !digits.rtrim().getAsDouble(count);
  const double bytes = std::ldexp(count, shift);
  if (!is_number || !(bytes == 0 || (bytes >= 0x1p20 && bytes < 0x1p63))) {
    fail(ErrorCode::invalid_argument,
         "KILN_CACHE_MAX_SIZE is {}, but must be a number with a unit, from 1M up, as in 500M or 1.5G, "
         "or 0 for no cap",
         quote(text));
  }
  return static_cast<std::int64_t>(bytes);
}

std::optional<bool> parse_shared(llvm::StringRef text) {
  const std::string word = text.trim().lower();
  if (word.empty() || word == "auto") return std::nullopt;
  if (word == "yes" || word == "true" || word == "on" || word == "1") return true;
  if (word == "no" || word == "false" || word == "off" || word == "0") return false;
  fail(ErrorCode::invalid_argument, "KILN_CACHE_SHARED is {}, but must be yes, no or auto", quote(text));
}

std::vector<std::string> parse_paths(llvm::StringRef text) {
  llvm::SmallVector<llvm::StringRef> paths;
  text.split(paths, ':', -1, /*KeepEmpty=*/false);
  return {paths.begin(), paths.end()};
}

}  // namespace

std::string default_cache_dir() {
  namespace paths = llvm::sys::path;
  if (const llvm::StringRef chosen = variable("KILN_CACHE_DIR"); !chosen.empty()) return chosen.str();
  llvm::SmallString<256> path;
  // The XDG specification says to ignore an empty or relative value, which LLVM passes on.
  if (!paths::cache_directory(path) || !paths::is_absolute(path)) {
    if (!paths::home_directory(path) || !paths::is_absolute(path)) return {};
    paths::append(path, ".cache");
  }
  paths::append(path, "kiln");
  return std::string(path);
}

StoreOptions with_environment(StoreOptions options) {
  if (!options.trust_others) options.trust_others = variable("KILN_CACHE_TRUST") == "everyone";
  if (!options.max_bytes) {
    const llvm::StringRef size = variable("KILN_CACHE_MAX_SIZE");
    options.max_bytes = size.empty() ? default_max_bytes : parse_size(size);
  }
  if (!options.layers) options.layers = parse_paths(variable("KILN_CACHE_PATH"));
  if (!options.shared) options.shared = parse_shared(variable("KILN_CACHE_SHARED"));
  if (!options.temporary) options.temporary = variable("TMPDIR").str();
  if (!options.remote) options.remote = variable("KILN_REMOTE").str();
  return options;
}

}  // namespace kiln
