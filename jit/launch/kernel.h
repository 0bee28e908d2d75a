// A compiled kernel.
#pragma once

#include <string>

#include "jit/support/hash.h"

namespace kiln {

struct Kernel {
  Key key;
  std::string entry;     // the name of its one __global__ function
  std::string source;    // as rendered, without the embedded headers that it includes
  std::string compiler;  // "NVRTC 13.0"
  std::string cubin;
  int registers = 0;
  int spill_bytes = 0;

  bool operator==(const Kernel&) const = default;
};

}  // namespace kiln
