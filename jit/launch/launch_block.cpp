// Patches prepared parameters.
#include "jit/launch/launch_block.h"

#include <algorithm>

namespace kiln {

LaunchBlock::LaunchBlock(const Executable& executable, Values values, int device)
    : executable_(&executable),
      device_(device),
      values_(values.begin(), values.end()),
      workspace_bytes_(executable.workspace_bytes(values)) {
  executable.check_limits(values);
  executable.make_ready(device);
  for (const Executable::Stage& stage : executable.stages()) {
    const auto* drafted = reinterpret_cast<const void*>(unused_address);
    blocks_.push_back({stage.draft, &stage, std::vector(stage.writers.size(), drafted)});
  }
  outdate(executable.unusual(values));
}

// Slots are only marked here: a tensor map needs its address and a context, which the next run has.
void LaunchBlock::outdate(VariableSet changed) {
  for (Block& block : blocks_) {
    if ((block.stage->grid_variables & changed) != 0) block.grid = block.stage->grid(values_);
    for (auto& patch : block.patches) patch.stale = patch.stale || (patch.variables & changed) != 0;
  }
}

void LaunchBlock::resize(Values values) {
  executable_->check_limits(values);
  const VariableSet changed = differences(values_, values);
  std::copy(values.begin(), values.end(), values_.begin());
  workspace_bytes_ = executable_->workspace_bytes(values);
  outdate(changed);
}

void LaunchBlock::run(const Addresses& addresses, CUstream stream) {
  const ContextScope scope(executable_->machine(), device_);
  const Driver& driver = executable_->machine().driver();
  for (auto next = blocks_.begin(); next != blocks_.end();) {
    Block& block = *next++;
    if (!block.grid) continue;
    ParamLine* params = block.params.data();
    for (std::size_t index = 0; auto& patch : block.patches) {
      const void* base = addresses.base(patch.tensor);
      if (patch.stale) {
        patch.anchor = block.stage->writers[index].write(driver, values_, base, params);
        patch.stale = false;
      } else if (base != block.bases[index]) {
        patch.anchor.move(driver, base, params);
      }
      block.bases[index++] = base;
    }
    next += block.stage->launch(driver, *block.grid, params, stream);
  }
}

}  // namespace kiln
