// Parameters that are kept between launches, and patched only where something changed.
#pragma once

#include <optional>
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

  const Executable& executable() const { return executable_; }
  Values values() const { return values_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  struct Field : Executable::Stage::Patch {
    int tensor;
    bool located;
    bool stale = true;     // a variable that it reads has changed since it was written
    bool movable = false;  // as write_slot() answered
    const void* base = nullptr;
  };

  struct Block {
    const Executable::Stage* stage;
    std::optional<Executable::Grid> grid;
    std::vector<ParamLine> params;
    std::vector<Field> fields;
  };

  const Executable& executable_;
  int device_;
  std::vector<std::int64_t> values_;
  std::size_t workspace_bytes_;
  std::vector<Block> blocks_;
};

}  // namespace kiln
