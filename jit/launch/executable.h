// A variant with its kernels loaded.
#pragma once

#include <array>
#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "jit/launch/machine.h"
#include "jit/launch/slots.h"
#include "jit/launch/tables.h"

namespace kiln {

// Throws Error (unsupported) unless kernels built for `gpu` run on this device.
void check_architecture(const Machine& machine, const GpuProfile& gpu, int device);

// Safe to share between threads. Once it is ready on a device, it uses neither a lock nor the heap.
class Executable {
 public:
  using Grid = std::array<unsigned, 3>;

  // One step, with all that does not change between its launches worked out.
  class Stage {
   public:
    struct Patch {
      const Slot* slot;
      VariableSet variables;
    };

    Stage(const Driver& driver, const Step& step, const Key& key, CUkernel kernel);

    // Nothing if the step is skipped at these values.
    std::optional<Grid> grid(Values values) const;
    void launch(const Driver& driver, const Grid& grid, ParamLine* params, CUstream stream) const;

    const Step& step;
    Key key;
    VariableSet grid_variables;
    std::vector<ParamLine> constants;  // the parameters, less the slots in `patches`
    std::vector<Patch> patches;

   private:
    CUkernel kernel_;
    std::vector<CUlaunchAttribute> attributes_;
  };

  // Takes a validated variant and kernels built for `gpu`, and is ready on `device`. `variable_names` are
  // for error messages.
  Executable(Machine& machine, Variant variant, std::span<const Kernel> kernels, GpuProfile gpu, int device,
             std::vector<std::string> variable_names);

  Machine& machine() const { return machine_; }
  const Variant& variant() const { return variant_; }
  const std::vector<Stage>& stages() const { return stages_; }

  void make_ready(int device) const {
    if (device < 0 || device >= max_devices || !ready_[device]) configure(device);
  }

  // Throws Error (invalid_argument) unless the values lie within the variant's limits.
  void check_limits(Values values) const;
  std::size_t workspace_bytes(Values values) const { return variant_.workspace_bytes.evaluate(values); }

  // Builds each step's parameters on the stack, and launches it. The values must have passed check_limits(),
  // and a device where it is ready must be current.
  void launch(Values values, const Addresses& addresses, CUstream stream) const;

 private:
  void configure(int device) const;
  [[noreturn]] void refuse(const Limit& limit, Values values) const;

  Machine& machine_;
  const Variant variant_;
  const std::vector<Limit> limits_;
  std::vector<Stage> stages_;
  mutable std::array<std::atomic<bool>, max_devices> ready_{};
  const GpuProfile gpu_;
  const std::vector<std::string> variable_names_;
};

}  // namespace kiln
