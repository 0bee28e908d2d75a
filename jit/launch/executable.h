// A variant with its kernels loaded.
#pragma once

#include <array>
#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "jit/launch/machine.h"
#include "jit/launch/slots.h"
#include "jit/launch/tables.h"

namespace kiln {

// A launch's context has too few SMs together for its clusters, as a green context may. It is still sound.
struct ClusterRefused : Error {
  explicit ClusterRefused(int cluster)
      : Error(ErrorCode::device, "launching a kernel: the context cannot hold a cluster of " +
                                     std::to_string(cluster) + " blocks"),
        blocks(cluster) {}

  int blocks;
};

// Throws Error (unsupported) unless kernels built for `gpu` run on this device.
void check_architecture(const Machine& machine, const GpuProfile& gpu, int device);

inline VariableSet differences(Values before, Values after) {
  VariableSet changed = 0;
  for (std::size_t index = 0; index < before.size(); ++index) {
    if (before[index] != after[index]) changed |= variable_bit(index);
  }
  return changed;
}

// Safe to share between threads. Once it is ready on a device, its kernels launch with no lock and no heap.
class Executable {
 public:
  using Grid = std::array<unsigned, 3>;

  // One step, with all that does not change between its launches worked out.
  class Stage {
   public:
    // A slot that changes between launches.
    struct Patch {
      VariableSet variables;
      int tensor;
      bool stale = true;  // it must be written, and not just moved
      Anchor anchor = {};
    };

    // The step at some values, but for the addresses of its tensors.
    struct Draft {
      std::optional<Grid> grid;
      std::vector<ParamLine> params;
      std::vector<Patch> patches;
    };

    // Loads the step's kernel, or opens its library.
    Stage(Machine& machine, const Step& source, std::span<const Kernel> kernels, int device);

    // Fills the draft.
    void prepare(const Driver& driver, Values values);
    // Nothing if the step is skipped at these values.
    std::optional<Grid> grid(Values values) const;
    // Returns how many of the next steps it has made needless.
    int launch(const Driver& driver, const Grid& grid, ParamLine* params, CUstream stream) const;

    const Step& step;
    Key key = {};
    VariableSet grid_variables;
    Draft draft;                      // at the usual values
    std::vector<SlotWriter> writers;  // one for each patch

   private:
    std::array<Formula, 3> grid_;
    CUkernel kernel_ = nullptr;
    const VendorLibrary* library_ = nullptr;
    std::vector<CUlaunchAttribute> attributes_;
  };

  // Takes a validated variant and kernels built for `gpu`, and is ready on `device`. `variable_names` are
  // for error messages. Parameters are drafted at the `usual` values, and a launch writes only the slots that
  // read a variable with another value.
  Executable(Machine& machine, Variant variant, std::span<const Kernel> kernels, GpuProfile gpu, int device,
             std::vector<std::string> variable_names, std::optional<Values> usual = {});

  Machine& machine() const { return machine_; }
  const Variant& variant() const { return variant_; }
  const std::vector<Stage>& stages() const { return stages_; }

  void make_ready(int device) const {
    if (device < 0 || device >= max_devices || !ready_[device]) configure(device);
  }

  // The variables whose values are not the usual ones; every bit if it has none.
  VariableSet unusual(Values values) const { return usual_ ? differences(*usual_, values) : ~VariableSet{0}; }

  // Throws Error (invalid_argument) unless the values lie within the variant's limits.
  void check_limits(Values values) const {
    if (unusual(values) != 0) check_each_limit(values);
  }
  std::size_t workspace_bytes(Values values) const { return workspace_bytes_(values); }

  // Builds each step's parameters on the stack, and launches it. The values must have passed check_limits(),
  // and a device where it is ready must be current.
  void launch(Values values, const Addresses& addresses, CUstream stream) const;

 private:
  void prepare(Values usual, int device);
  void configure(int device) const;
  void check_each_limit(Values values) const;
  [[noreturn]] void refuse(const Limit& limit, Values values) const;

  Machine& machine_;
  const Variant variant_;
  const std::vector<Limit> limits_;
  const Formula workspace_bytes_;
  std::optional<std::vector<std::int64_t>> usual_;  // within the limits
  std::vector<Stage> stages_;
  mutable std::array<std::atomic<bool>, max_devices> ready_{};
  const GpuProfile gpu_;
  const std::vector<std::string> variable_names_;
};

}  // namespace kiln
