// Detects GPUs and loads kernels.
#include "jit/launch/machine.h"

#include <algorithm>
#include <memory>

#include "jit/support/fail.h"

namespace kiln {
namespace {

constexpr int max_portable_cluster = 8;

bool blames_cubin(CUresult result) {
  constexpr std::array results{CUDA_ERROR_INVALID_IMAGE,  CUDA_ERROR_NO_BINARY_FOR_GPU,
                               CUDA_ERROR_INVALID_PTX,    CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
                               CUDA_ERROR_INVALID_SOURCE, CUDA_ERROR_NOT_FOUND,
                               CUDA_ERROR_INVALID_VALUE,  CUDA_ERROR_NOT_SUPPORTED};
  return std::find(results.begin(), results.end(), result) != results.end();
}

}  // namespace

Machine::Machine(const Driver& driver, const VendorLibrary* stand_in) : driver_(driver), stand_in_(stand_in) {
  driver_.check(driver_.device_count(&device_count_), "counting the GPUs");
  device_count_ = std::min(device_count_, max_devices);
}

void Machine::check_device(int device) const {
  if (device < 0 || device >= device_count_) {
    fail(ErrorCode::invalid_argument, "there is no device {}: the devices are 0 to {}", device,
         device_count_ - 1);
  }
}

int Machine::attribute(CUdevice_attribute which, int device) const {
  int value = 0;
  driver_.check(driver_.device_attribute(&value, which, device), "reading the GPU's properties");
  return value;
}

Arch Machine::arch(int device) const {
  check_device(device);
  return arch_of(attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
                 attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
}

GpuProfile Machine::profile(int device) const {
  const Arch architecture = arch(device);
  std::array<char, 256> name{};
  driver_.check(driver_.device_name(name.data(), name.size() - 1, device), "reading the GPU's name");
  return identify_gpu(name.data(), architecture, attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device),
                      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device),
                      attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, device));
}

CUcontext Machine::primary_context(int device) {
  check_device(device);
  CUcontext context = contexts_[device].load();
  if (context == nullptr) {
    // Never released, so threads that race here only raise its count.
    driver_.check(driver_.retain_primary_context(&context, device), "opening the GPU");
    contexts_[device].store(context);
  }
  return context;
}

void Machine::check_loading(CUresult result, const std::string& compiler) const {
  if (!blames_cubin(result)) return driver_.check(result, "loading a kernel");
  const char* name = "an unknown error";
  driver_.error_name(result, &name);
  throw KernelRefused(fmt::format("the driver, for CUDA {}, refuses a kernel that {} built ({})",
                                  driver_.cuda_version(), compiler, name));
}

void Machine::admit(Loaded& loaded, const Kernel& kernel, const Step& step, int device) const {
  if (loaded.param_bytes != static_cast<std::size_t>(step.table.bytes)) {
    throw KernelRefused(fmt::format("{} takes {} bytes of parameters, but its table describes {}",
                                    kernel.entry, loaded.param_bytes, step.table.bytes));
  }
  configure(loaded, step.shape, device);
}

// A kernel that fails any check is unloaded again, so that a rebuilt one can take its key.
Machine::Loaded Machine::open(const Kernel& kernel, const Step& step, int device) const {
  CUlibrary library = nullptr;
  check_loading(driver_.load_library(&library, kernel.cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
                kernel.compiler);
  std::unique_ptr<CUlib_st, decltype(driver_.unload_library)> owner(library, driver_.unload_library);
  Loaded loaded{.compiler = kernel.compiler};
  check_loading(driver_.library_kernel(&loaded.handle, library, kernel.entry.c_str()), kernel.compiler);
  std::size_t offset = 0;
  check_loading(driver_.kernel_param_info(loaded.handle, 0, &offset, &loaded.param_bytes), kernel.compiler);
  admit(loaded, kernel, step, device);
  std::ignore = owner.release();
  return loaded;
}

void Machine::configure(Loaded& kernel, const LaunchShape& shape, int device) const {
  const auto set = [&](CUfunction_attribute attribute, int value) {
    check_loading(driver_.set_kernel_attribute(attribute, value, kernel.handle, device), kernel.compiler);
  };
  if (shape.cluster > max_portable_cluster) set(CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
  // Only ever raised: another plan may be launching this kernel.
  const auto allowed = kernel.shared_bytes.find(device);
  if (allowed != kernel.shared_bytes.end() && allowed->second >= shape.shared_bytes) return;
  set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shape.shared_bytes);
  kernel.shared_bytes[device] = shape.shared_bytes;
}

CUkernel Machine::load(const Kernel& kernel, const Step& step, int device) {
  const ContextScope scope(*this, device);
  const std::lock_guard lock(mutex_);
  const auto known = kernels_.find(kernel.key);
  if (known == kernels_.end()) {
    return kernels_.emplace(kernel.key, open(kernel, step, scope.device())).first->second.handle;
  }
  admit(known->second, kernel, step, scope.device());
  return known->second.handle;
}

void Machine::configure(const Key& kernel, const LaunchShape& shape, int device) {
  const ContextScope scope(*this, device);
  const std::lock_guard lock(mutex_);
  configure(kernels_.at(kernel), shape, scope.device());
}

const VendorLibrary& Machine::library(const Vendor& vendor) const {
  try {
    return stand_in_ != nullptr ? *stand_in_ : vendor.open();
  } catch (const Error& error) {
    throw KernelRefused(error.what());
  }
}

const VendorLibrary& Machine::library_for(const Step& step) const {
  const VendorLibrary& opened = library(*step.vendor);
  const auto is_version = [](const Slot& slot) { return slot.name == version_setting; };
  const auto slot = std::find_if(step.table.slots.begin(), step.table.slots.end(), is_version);
  const std::int64_t wanted = slot != step.table.slots.end() ? slot->value.as_constant().value_or(0) : 0;
  if (wanted == any_version || wanted == opened.version()) return opened;
  throw KernelRefused(fmt::format("its algorithm belongs to {} {}, but version {} is here",
                                  step.vendor->title, wanted, opened.version()));
}

Machine& system_machine() {
  // Never destroyed: other threads and static destructors may launch while the process exits.
  static Machine& machine = *new Machine(system_driver());
  return machine;
}

}  // namespace kiln
