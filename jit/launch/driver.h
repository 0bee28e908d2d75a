// The CUDA driver, reached through one table of function pointers that tests can replace.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string>
#include <string_view>

#include "kiln/error.h"

// Each function, with the version of the signature that Kiln calls, and its name in the table.
#define KILN_DRIVER_FUNCTIONS(X)                                  \
  X(cuInit, 2000, init)                                           \
  X(cuDriverGetVersion, 2020, driver_version)                     \
  X(cuGetErrorName, 6000, error_name)                             \
  X(cuGetErrorString, 6000, error_string)                         \
  X(cuDeviceGetCount, 2000, device_count)                         \
  X(cuDeviceGetName, 2000, device_name)                           \
  X(cuDeviceGetAttribute, 2000, device_attribute)                 \
  X(cuDevicePrimaryCtxRetain, 7000, retain_primary_context)       \
  X(cuCtxGetCurrent, 4000, current_context)                       \
  X(cuCtxGetDevice, 2000, current_device)                         \
  X(cuCtxPushCurrent, 4000, push_context)                         \
  X(cuCtxPopCurrent, 4000, pop_context)                           \
  X(cuLibraryLoadData, 12000, load_library)                       \
  X(cuLibraryUnload, 12000, unload_library)                       \
  X(cuLibraryGetKernel, 12000, library_kernel)                    \
  X(cuKernelGetParamInfo, 12040, kernel_param_info)               \
  X(cuKernelSetAttribute, 12000, set_kernel_attribute)            \
  X(cuTensorMapEncodeTiled, 12000, encode_tensor_map)             \
  X(cuTensorMapReplaceAddress, 12000, replace_tensor_map_address) \
  X(cuLaunchKernelEx, 11060, launch_kernel)                       \
  X(cuMemAlloc, 3020, allocate)                                   \
  X(cuMemFree, 3020, free)                                        \
  X(cuMemcpyHtoDAsync, 3020, copy_to_device)                      \
  X(cuMemcpyDtoHAsync, 3020, copy_to_host)                        \
  X(cuMemcpyDtoDAsync, 3020, copy_on_device)                      \
  X(cuMemsetD8Async, 3020, fill_bytes)                            \
  X(cuStreamCreate, 2000, create_stream)                          \
  X(cuStreamDestroy, 4000, destroy_stream)                        \
  X(cuStreamSynchronize, 2000, synchronize_stream)                \
  X(cuStreamBeginCapture, 10010, begin_capture)                   \
  X(cuStreamEndCapture, 10000, end_capture)                       \
  X(cuThreadExchangeStreamCaptureMode, 10010, swap_capture_mode)  \
  X(cuGraphGetNodes, 10000, graph_nodes)                          \
  X(cuGraphKernelNodeGetParams, 12000, kernel_node_params)        \
  X(cuGraphInstantiateWithFlags, 11040, instantiate_graph)        \
  X(cuGraphLaunch, 10000, launch_graph)                           \
  X(cuGraphDestroy, 10000, destroy_graph)                         \
  X(cuGraphExecDestroy, 10000, destroy_graph_exec)                \
  X(cuEventCreate, 2000, create_event)                            \
  X(cuEventDestroy, 4000, destroy_event)                          \
  X(cuEventRecord, 2000, record_event)                            \
  X(cuEventElapsedTime, 2000, elapsed_time)

namespace kiln {

// The GPU's memory is full. Its context is still sound.
struct OutOfDeviceMemory : Error {
  explicit OutOfDeviceMemory(const std::string& message) : Error(ErrorCode::device, message) {}
};

struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): `member` is a declarator.
#define KILN_DECLARE(function, version, member) PFN_##function##_v##version member = nullptr;
  KILN_DRIVER_FUNCTIONS(KILN_DECLARE)
#undef KILN_DECLARE
  // The simulator of test/simulator, whose device memory is the host's.
  bool is_simulated = false;

  // Throws Error (device), which says what was being done and what the driver answered.
  void check(CUresult result, std::string_view doing) const {
    if (result != CUDA_SUCCESS) [[unlikely]]
      raise(result, doing);
  }

  // The newest CUDA that it serves: "13.0".
  std::string cuda_version() const;

 private:
  [[noreturn]] void raise(CUresult result, std::string_view doing) const;
};

// The machine's driver, opened and initialised on the first call. Throws Error (device) where there is no
// driver, no GPU, or too old a driver.
const Driver& system_driver();

// The newest CUDA that the machine's driver serves, as 13000, or 0 if there is none. It does not initialise
// CUDA, so the process may still fork.
int installed_driver_version();

// Whether system_driver() succeeds.
bool has_gpu();

}  // namespace kiln
