// Runs the real `kiln` program, in a folder and with a cache of its own.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "test/support/scratch_cache.h"

namespace kiln {

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

struct Program : ScratchCache {
  std::string path(std::string_view name) const { return root + "/" + std::string(name); }
  // Returns its path.
  std::string write(std::string_view name, const std::string& text) const;

  // KILN_CACHE_DIR is `folder`, and Kiln's other variables are unset.
  Outcome kiln(const std::vector<std::string>& arguments) const;
};

}  // namespace kiln
