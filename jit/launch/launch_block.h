// Parameters that are kept between launches, and patched only where something changed.
#pragma once

#include <vector>

#include "jit/launch/executable.h"

namespace kiln {

// For one thread at a time. The executable must outlive it. Only the constructor uses the heap.
class LaunchBlock {
 public:
  // This and resize() throw as Executable::check_limits() does, and then change nothing.
  LaunchBlock(const Executable& executable, Values values, int device);
  void resize(Values values);

  // Makes the device current while it launches.
  void run(const Addresses& addresses, CUstream stream);

  const Executable& executable() const { return *executable_; }
  int device() const { return device_; }
  Values values() const { return values_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  struct Block : Executable::Stage::Draft {
    const Executable::Stage* stage;
    std::vector<const void*> bases;  // the tensor that each patch points into
  };

  void outdate(VariableSet changed);

  const Executable* executable_;
  int device_;
  std::vector<std::int64_t> values_;
  std::size_t workspace_bytes_;
  std::vector<Block> blocks_;
};

}  // namespace kiln
