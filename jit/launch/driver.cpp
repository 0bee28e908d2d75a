// Opens the machine's CUDA driver.
#include "jit/launch/driver.h"

#include <dlfcn.h>

#include "jit/support/fail.h"

namespace kiln {
namespace {

// cuKernelGetParamInfo is the newest function that Kiln calls.
constexpr std::string_view oldest_driver = "12.4";

// Never closed: kernels stay loaded until the process ends.
void* open_libcuda() { return dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL); }

Driver open_driver() {
  void* library = open_libcuda();
  if (library == nullptr) fail(ErrorCode::device, "no NVIDIA driver was found ({})", dlerror());
  const auto find = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library, "cuGetProcAddress_v2"));
  const auto require = [&](const char* name, int version) {
    void* function = nullptr;
    if (find != nullptr) find(name, &function, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    if (function == nullptr) {
      fail(ErrorCode::device, "libcuda.so.1 has no {}: Kiln needs a driver for CUDA {} or later, not a stub",
           name, oldest_driver);
    }
    return function;
  };

  Driver driver;
#define KILN_RESOLVE(function, version, member) \
  driver.member = reinterpret_cast<decltype(driver.member)>(require(#function, version));
  KILN_DRIVER_FUNCTIONS(KILN_RESOLVE)
#undef KILN_RESOLVE
  driver.is_simulated = dlsym(library, "kiln_simulator") != nullptr;
  driver.check(driver.init(0), "starting the CUDA driver");
  return driver;
}

}  // namespace

void Driver::raise(CUresult result, std::string_view doing) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (error_name(result, &name) != CUDA_SUCCESS || error_string(result, &meaning) != CUDA_SUCCESS) {
    fail(ErrorCode::device, "{}: CUDA error {}", doing, static_cast<int>(result));
  }
  const std::string message = fmt::format("{}: {} ({})", doing, meaning, name);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfDeviceMemory(message);
  throw Error(ErrorCode::device, message);
}

std::string Driver::cuda_version() const {
  int number = 0;
  check(driver_version(&number), "asking for the driver's version");
  return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
}

const Driver& system_driver() {
  static const Driver driver = open_driver();
  return driver;
}

int installed_driver_version() {
  void* library = open_libcuda();
  if (library == nullptr) return 0;
  const auto read = reinterpret_cast<PFN_cuDriverGetVersion_v2020>(dlsym(library, "cuDriverGetVersion"));
  int version = 0;
  return read != nullptr && read(&version) == CUDA_SUCCESS ? version : 0;
}

bool has_gpu() {
  try {
    system_driver();
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace kiln
