// Loads a variant's kernels, and launches its steps.
#include "jit/launch/executable.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln {

void check_architecture(const Machine& machine, const GpuProfile& gpu, int device) {
  if (machine.arch(device) == gpu.arch) return;
  const GpuProfile present = machine.profile(device);
  fail(ErrorCode::unsupported,
       "the plan is for {} ({}), but device {} is {} ({}); open a session for each kind of GPU", gpu.name,
       arch_name(gpu.arch), device, present.name, arch_name(present.arch));
}

Executable::Stage::Stage(Machine& machine, const Step& source, std::span<const Kernel> kernels, int device)
    : step(source),
      grid_variables(variables_of(step.shape)),
      draft{.params = std::vector<ParamLine>(ceil_div(
                step.vendor != nullptr ? step.vendor->call_bytes : step.table.bytes, sizeof(ParamLine)))},
      grid_{Formula(step.shape.grid[0]), Formula(step.shape.grid[1]), Formula(step.shape.grid[2])} {
  if (step.vendor == nullptr) {
    key = kernels[step.kernel].key;
    kernel_ = machine.load(kernels[step.kernel], step, device);
  } else {
    library_ = &machine.library_for(step);
  }
  if (grid_variables == 0) draft.grid = grid({});
  for (const Slot& slot : step.table.slots) {
    const SlotWriter writer(slot);
    const VariableSet variables = variables_of(slot);
    if (variables != 0 || has_location(slot.kind)) {
      draft.patches.push_back({variables, slot.location.tensor});
      writers.push_back(writer);
    } else {
      writer.write(machine.driver(), {}, nullptr, draft.params.data());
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

void Executable::Stage::prepare(const Driver& driver, Values values) {
  draft.grid = grid(values);
  if (!draft.grid) return;
  const auto* base = reinterpret_cast<const void*>(unused_address);
  for (std::size_t index = 0; index < writers.size(); ++index) {
    draft.patches[index].anchor = writers[index].write(driver, values, base, draft.params.data());
    draft.patches[index].stale = false;
  }
}

std::optional<Executable::Grid> Executable::Stage::grid(Values values) const {
  Grid extents;
  // The last axis is the one that skips another piece's step.
  for (std::size_t axis = extents.size(); axis-- > 0;) {
    extents[axis] = grid_[axis](values);
    if (extents[axis] == 0) return std::nullopt;
  }
  return extents;
}

int Executable::Stage::launch(const Driver& driver, const Grid& grid, ParamLine* params,
                              CUstream stream) const {
  if (library_ != nullptr) return library_->run(params, stream) ? step.kernel : 0;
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
  const CUresult result =
      driver.launch_kernel(&config, reinterpret_cast<CUfunction>(kernel_), arguments, nullptr);
  if (result == CUDA_ERROR_INVALID_CLUSTER_SIZE) throw ClusterRefused(step.shape.cluster);
  driver.check(result, "launching a kernel");
  return 0;
}

Executable::Executable(Machine& machine, Variant variant, std::span<const Kernel> kernels, GpuProfile gpu,
                       int device, std::vector<std::string> variable_names, std::optional<Values> usual)
    : machine_(machine),
      variant_(std::move(variant)),
      limits_(all_limits(variant_)),
      workspace_bytes_(variant_.workspace_bytes),
      gpu_(std::move(gpu)),
      variable_names_(std::move(variable_names)) {
  check_architecture(machine_, gpu_, device);
  for (const Step& step : variant_.steps) stages_.emplace_back(machine_, step, kernels, device);
  ready_[device] = true;
  if (usual) prepare(*usual, device);
}

void Executable::prepare(Values usual, int device) {
  const ContextScope scope(machine_, device);
  try {
    check_each_limit(usual);
    for (Stage& stage : stages_) stage.prepare(machine_.driver(), usual);
    usual_.emplace(usual.begin(), usual.end());
  } catch (const Error&) {
    // Other values may be served, and a launch at these meets the same error.
  }
}

void Executable::configure(int device) const {
  check_architecture(machine_, gpu_, device);
  for (const Stage& stage : stages_) {
    if (stage.step.vendor == nullptr) machine_.configure(stage.key, stage.step.shape, device);
  }
  ready_[device] = true;
}

void Executable::check_each_limit(Values values) const {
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
  const VariableSet changed = unusual(values);
  for (auto next = stages_.begin(); next != stages_.end();) {
    const Stage& stage = *next++;
    const Stage::Draft& draft = stage.draft;
    const auto grid = (stage.grid_variables & changed) != 0 ? stage.grid(values) : draft.grid;
    if (!grid) continue;
    std::copy(draft.params.begin(), draft.params.end(), params.begin());
    for (std::size_t index = 0; const Stage::Patch& patch : draft.patches) {
      const void* base = addresses.base(patch.tensor);
      if (patch.stale || (patch.variables & changed) != 0) {
        stage.writers[index].write(driver, values, base, params.data());
      } else {
        patch.anchor.move(driver, base, params.data());
      }
      ++index;
    }
    next += stage.launch(driver, *grid, params.data(), stream);
  }
}

}  // namespace kiln
