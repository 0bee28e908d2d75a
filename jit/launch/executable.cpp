// Loads a variant's kernels, and launches its steps.
#include "jit/launch/executable.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln {

void check_architecture(const Machine& machine, const GpuProfile& gpu, int device) {
  const GpuProfile present = machine.profile(device);
  if (present.arch == gpu.arch) return;
  fail(ErrorCode::unsupported,
       "the plan is for {} ({}), but device {} is {} ({}); open a session for each kind of GPU", gpu.name,
       arch_name(gpu.arch), device, present.name, arch_name(present.arch));
}

Executable::Stage::Stage(const Driver& driver, const Step& source, const Key& kernel_key, CUkernel kernel)
    : step(source),
      key(kernel_key),
      grid_variables(variables_of(step.shape)),
      constants(ceil_div(step.table.bytes, sizeof(ParamLine))),
      kernel_(kernel) {
  for (const Slot& slot : step.table.slots) {
    const VariableSet variables = variables_of(slot);
    if (variables != 0 || has_location(slot.kind)) {
      patches.push_back({&slot, variables});
    } else {
      write_slot(driver, slot, {}, nullptr, constants.data());
    }
  }
  if (step.shape.cluster > 1) {
    CUlaunchAttribute& attribute = attributes_.emplace_back();
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {static_cast<unsigned>(step.shape.cluster), 1, 1};
  }
  if (step.shape.dependent) {
    CUlaunchAttribute& attribute = attributes_.emplace_back();
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
}

std::optional<Executable::Grid> Executable::Stage::grid(Values values) const {
  Grid extents;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    extents[axis] = step.shape.grid[axis].evaluate(values);
    if (extents[axis] == 0) return std::nullopt;
  }
  return extents;
}

void Executable::Stage::launch(const Driver& driver, const Grid& grid, ParamLine* params,
                               CUstream stream) const {
  const CUlaunchConfig config{.gridDimX = grid[0],
                              .gridDimY = grid[1],
                              .gridDimZ = grid[2],
                              .blockDimX = static_cast<unsigned>(step.shape.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(step.shape.shared_bytes),
                              .hStream = stream,
                              .attrs = const_cast<CUlaunchAttribute*>(attributes_.data()),
                              .numAttrs = static_cast<unsigned>(attributes_.size())};
  // Not a packed buffer: where an over-aligned struct lies in one depends on the architecture.
  void* arguments[] = {params};
  driver.check(driver.launch_kernel(&config, reinterpret_cast<CUfunction>(kernel_), arguments, nullptr),
               "launching a kernel");
}

Executable::Executable(Machine& machine, Variant variant, std::span<const Kernel> kernels, GpuProfile gpu,
                       int device, std::vector<std::string> variable_names)
    : machine_(machine),
      variant_(std::move(variant)),
      limits_(all_limits(variant_)),
      gpu_(std::move(gpu)),
      variable_names_(std::move(variable_names)) {
  check_architecture(machine_, gpu_, device);
  for (const Step& step : variant_.steps) {
    const Kernel& kernel = kernels[step.kernel];
    stages_.emplace_back(machine_.driver(), step, kernel.key, machine_.load(kernel, step, device));
  }
  ready_[device] = true;
}

void Executable::configure(int device) const {
  check_architecture(machine_, gpu_, device);
  for (const Stage& stage : stages_) machine_.configure(stage.key, stage.step.shape, device);
  ready_[device] = true;
}

void Executable::check_limits(Values values) const {
  for (const Limit& limit : limits_) {
    const std::int64_t value = limit.value.evaluate(values);
    if (value < limit.least || value > limit.most) refuse(limit, values);
  }
}

void Executable::refuse(const Limit& limit, Values values) const {
  const std::string where = join(limit.value.variables(), ", ", [&](int variable) {
    return fmt::format("{} = {}", Expr::variable(variable).to_string(variable_names_), values[variable]);
  });
  fail(ErrorCode::invalid_argument, "{}{} is {}, but {} serves only {} to {}",
       where.empty() ? "" : "at " + where + ", ", limit.what, limit.value.evaluate(values), variant_.name,
       limit.least, limit.most);
}

void Executable::launch(Values values, const Addresses& addresses, CUstream stream) const {
  const Driver& driver = machine_.driver();
  std::array<ParamLine, max_param_bytes / sizeof(ParamLine)> params;
  for (const Stage& stage : stages_) {
    const auto grid = stage.grid(values);
    if (!grid) continue;
    std::copy(stage.constants.begin(), stage.constants.end(), params.begin());
    for (const auto& [slot, variables] : stage.patches) {
      write_slot(driver, *slot, values, addresses.base(slot->location.tensor), params.data());
    }
    stage.launch(driver, *grid, params.data(), stream);
  }
}

}  // namespace kiln
