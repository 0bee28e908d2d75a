// What the reference runs on: the CPU, or a stream of a GPU. Both run the tasks of device/.
#include "jit/reference/processor.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <new>
#include <tuple>

#include "jit/compile/functions.h"
#include "jit/reference/device/call.cuh"
#include "jit/support/fail.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln::reference {

Memory CpuProcessor::allocate(std::size_t bytes) {
  static constexpr std::align_val_t alignment{256};
  Memory memory(static_cast<u8*>(::operator new(bytes, alignment)),
                [](u8* place) { ::operator delete(place, alignment); });
  // New memory is junk, as on a GPU, and junk that passes for a number so that a comparison notices it.
  std::memset(memory.get(), 0x11, bytes);
  return memory;
}

namespace {

// Kernels loop over what a grid of this size leaves.
constexpr std::int64_t most_blocks = 1 << 20;

// Threads compile different kernels side by side, and wait for each other only over the same one.
class LoadedKernels {
 public:
  CUkernel find(const TaskInfo& task, int device, Arch arch) {
    const KernelSource source = source_of(task, arch);
    const Key function = task.function != nullptr ? kernel_key(source) : Key();
    std::unique_lock lock(mutex_);
    Entry& entry = entries_[{task.name, function, device}];
    lock.unlock();

    const std::lock_guard loading(entry.mutex);
    if (entry.kernel == nullptr) {
      const Step step{.table = {.bytes = task.job_bytes},
                      .shape = {.threads = block_threads, .shared_bytes = task.shared_bytes}};
      entry.kernel = system_machine().load(compile(source).kernel, step, device);
    }
    return entry.kernel;
  }

 private:
  struct Entry {
    std::mutex mutex;
    CUkernel kernel = nullptr;
  };

  std::mutex mutex_;
  std::map<std::tuple<std::string_view, Key, int>, Entry> entries_;
};

}  // namespace

static_assert(most_operands == max_function_operands);

float user_function(const float (&/*operands*/)[most_operands]) {
  fail(ErrorCode::unsupported, "the reference needs a GPU to call a device function");
}

KernelSource source_of(const CalledFunction& function, Arch arch) {
  constexpr std::string_view text = R"(#include "jit/reference/device/call.cuh"
namespace kiln::reference {{
float user_function(const float (&operands)[most_operands]) {{
  return {}(reinterpret_cast<const kiln_operands&>(operands));
}}
extern "C" __global__ void __launch_bounds__(block_threads)
kiln_reference_Call(const __grid_constant__ Job<Call> job) {{
  run_job(job);
}}
}}
)";
  return {"kiln_reference_Call", fmt::format(text, entry_of(function)), arch, sizeof(Job<Call>), {function}};
}

KernelSource source_of(const TaskInfo& task, Arch arch) {
  if (task.function != nullptr) return source_of(*task.function, arch);
  constexpr std::string_view text = R"(#include "jit/reference/device/tasks.cuh"
using namespace kiln::reference;
extern "C" __global__ void __launch_bounds__(block_threads)
kiln_reference_{0}(const __grid_constant__ Job<{0}> job) {{
  run_job(job);
}}
)";
  return {fmt::format("kiln_reference_{}", task.name), fmt::format(text, task.name), arch, task.job_bytes};
}

GpuProcessor::GpuProcessor()
    : driver_(system_machine().driver()),
      device_(ensure_context(system_machine())),
      profile_(system_machine().profile(device_)),
      stream_(driver_) {}

Memory GpuProcessor::allocate(std::size_t bytes) {
  const auto buffer = std::make_shared<DeviceBuffer>(stream_, bytes);
  return {buffer, static_cast<u8*>(buffer->data())};
}

void GpuProcessor::fill(u8* place, u8 byte, std::size_t bytes) {
  if (bytes == 0) return;
  driver_.check(driver_.fill_bytes(device_pointer(place), byte, bytes, stream_.get()), "filling GPU memory");
}

// The driver stages pageable memory before it returns.
void GpuProcessor::upload(u8* place, const void* host, std::size_t bytes) {
  driver_.check(driver_.copy_to_device(device_pointer(place), host, bytes, stream_.get()),
                "copying to the GPU");
}

void GpuProcessor::download(void* host, const u8* place, std::size_t bytes) {
  // So that the fault of a kernel is not blamed on the copy.
  stream_.synchronize();
  driver_.check(driver_.copy_to_host(host, device_pointer(place), bytes, stream_.get()),
                "copying from the GPU");
  stream_.synchronize();
}

void GpuProcessor::copy(u8* to, const u8* from, std::size_t bytes) {
  driver_.check(driver_.copy_on_device(device_pointer(to), device_pointer(from), bytes, stream_.get()),
                "copying on the GPU");
}

void GpuProcessor::start(const TaskInfo& task, const void* job, i64 count) {
  // The reference stays apart from the simulator that it checks, and is far quicker on the host.
  if (driver_.is_simulated && task.function == nullptr) return task.run_on_host(job);
  static LoadedKernels kernels;
  CUkernel kernel = kernels.find(task, device_, profile_.arch);
  const std::int64_t blocks = task.shared_bytes > 0 ? count : ceil_div(count, block_threads);
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(std::min(blocks, most_blocks)),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = block_threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(task.shared_bytes),
                              .hStream = stream_.get()};
  std::array parameters{const_cast<void*>(job)};
  driver_.check(
      driver_.launch_kernel(&config, reinterpret_cast<CUfunction>(kernel), parameters.data(), nullptr),
      "launching a kernel of the reference");
}

}  // namespace kiln::reference
