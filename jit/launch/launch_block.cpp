// Patches prepared parameters.
#include "jit/launch/launch_block.h"

namespace kiln {

LaunchBlock::LaunchBlock(const Executable& executable, Values values, int device)
    : executable_(executable),
      device_(device),
      values_(values.begin(), values.end()),
      workspace_bytes_(executable.workspace_bytes(values)) {
  executable.check_limits(values);
  executable.make_ready(device);
  for (const Executable::Stage& stage : executable.stages()) {
    Block block{&stage, stage.grid(values), stage.constants, {}};
    for (const auto& patch : stage.patches) {
      block.fields.push_back({patch, patch.slot->location.tensor, has_location(patch.slot->kind)});
    }
    blocks_.push_back(std::move(block));
  }
}

// Slots are only marked here: a tensor map needs its address and a context, which the next run has.
void LaunchBlock::resize(Values values) {
  executable_.check_limits(values);
  VariableSet changed = 0;
  for (std::size_t index = 0; index < values_.size(); ++index) {
    if (values_[index] != values[index]) changed |= variable_bit(index);
    values_[index] = values[index];
  }
  workspace_bytes_ = executable_.workspace_bytes(values);
  for (Block& block : blocks_) {
    if ((block.stage->grid_variables & changed) != 0) block.grid = block.stage->grid(values);
    for (Field& field : block.fields) field.stale = field.stale || (field.variables & changed) != 0;
  }
}

void LaunchBlock::run(const Addresses& addresses, CUstream stream) {
  const ContextScope scope(executable_.machine(), device_);
  const Driver& driver = executable_.machine().driver();
  for (Block& block : blocks_) {
    if (!block.grid) continue;
    for (Field& field : block.fields) {
      const void* base = field.located ? addresses.base(field.tensor) : nullptr;
      if (field.stale) {
        field.movable = write_slot(driver, *field.slot, values_, base, block.params.data());
        field.stale = false;
      } else if (base != field.base && field.movable) {
        move_slot(driver, *field.slot, values_, base, block.params.data());
      }
      field.base = base;
    }
    block.stage->launch(driver, *block.grid, block.params.data(), stream);
  }
}

}  // namespace kiln
