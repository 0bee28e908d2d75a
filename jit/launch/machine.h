// The GPUs that one driver sees, and the kernels loaded into it.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <mutex>

#include "jit/launch/driver.h"
#include "jit/launch/variant.h"
#include "jit/launch/vendor.h"
#include "jit/target/gpu_profile.h"
#include "kiln/error.h"

namespace kiln {

inline constexpr int max_devices = 64;

// The fault lies with one cubin, so another may load. Any other Error (device) is the machine's trouble.
struct KernelRefused : Error {
  explicit KernelRefused(const std::string& message) : Error(ErrorCode::device, message) {}
};

// Safe to share between threads. It never unloads a kernel, which a captured graph may still point to.
class Machine {
 public:
  // A `stand_in` takes the place of every vendor's library.
  explicit Machine(const Driver& driver, const VendorLibrary* stand_in = nullptr);

  const Driver& driver() const { return driver_; }
  int device_count() const { return device_count_; }
  Arch arch(int device) const;
  // Asks the driver much more than arch() does.
  GpuProfile profile(int device) const;

  // The calling thread's device, or -1 if it has no context.
  int thread_device() const {
    // Asking for the device of no context is an error, which compute-sanitizer would report.
    CUcontext context = nullptr;
    if (driver_.current_context(&context) != CUDA_SUCCESS || context == nullptr) return -1;
    CUdevice device = 0;
    return device_count_ == 1 || driver_.current_device(&device) == CUDA_SUCCESS ? device : -1;
  }
  // `device`, where -1 stands for the thread's device, or device 0 if it has none.
  int ordinal(int device) const { return device != -1 ? device : std::max(thread_device(), 0); }
  CUcontext primary_context(int device);

  // Loads the kernel unless its key is loaded, and readies it to run as `step` on `device`.
  CUkernel load(const Kernel& kernel, const Step& step, int device);
  // Readies a loaded kernel on a further device.
  void configure(const Key& kernel, const LaunchShape& shape, int device);

  // Throws KernelRefused if the library is missing.
  const VendorLibrary& library(const Vendor& vendor) const;
  // The library that a step calls. Throws KernelRefused unless it has the step's version.
  const VendorLibrary& library_for(const Step& step) const;

 private:
  struct Loaded {
    CUkernel handle;
    std::string compiler;
    std::size_t param_bytes;
    std::map<int, int> shared_bytes;  // by device: the most that a launch may ask for
  };

  void check_device(int device) const;
  int attribute(CUdevice_attribute which, int device) const;
  void check_loading(CUresult result, const std::string& compiler) const;
  Loaded open(const Kernel& kernel, const Step& step, int device) const;
  void admit(Loaded& loaded, const Kernel& kernel, const Step& step, int device) const;
  void configure(Loaded& kernel, const LaunchShape& shape, int device) const;

  const Driver driver_;
  const VendorLibrary* const stand_in_;
  int device_count_ = 0;
  std::array<std::atomic<CUcontext>, max_devices> contexts_{};
  std::mutex mutex_;
  std::map<Key, Loaded> kernels_;
};

// The machine of system_driver(), which throws as that does.
Machine& system_machine();

// Makes a device current for its lifetime. A context of that device that is current already is left alone.
class ContextScope {
 public:
  // Takes `device` as Machine::ordinal() does, but asks the driver only once.
  ContextScope(Machine& machine, int device) : driver_(machine.driver()) {
    const int current = machine.thread_device();
    device_ = device != -1 ? device : std::max(current, 0);
    pushed_ = device_ != current;
    if (pushed_) driver_.check(driver_.push_context(machine.primary_context(device_)), "switching device");
  }
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped = nullptr;
    if (pushed_) driver_.pop_context(&popped);
  }

  int device() const { return device_; }

 private:
  const Driver& driver_;
  int device_;
  bool pushed_;
};

}  // namespace kiln
