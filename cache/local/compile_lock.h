// Lets one process compile a kernel while the others wait for it.
#pragma once

#include <chrono>
#include <string>

#include "jit/support/hash.h"

namespace kiln {

// A lock on one byte of a file, which the operating system drops when its holder dies. It only saves work:
// whoever fails to get it goes on and compiles.
class CompileLock {
 public:
  CompileLock() = default;
  CompileLock(const std::string& path, const Key& key, std::chrono::milliseconds patience);
  CompileLock(CompileLock&& other) noexcept;
  CompileLock& operator=(CompileLock&& other) noexcept;
  ~CompileLock();

  bool held() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

}  // namespace kiln
