// The functions of libcuda.so.1 that Kiln calls, for one simulated GPU. Work runs as it is enqueued, on the
// calling thread. A fault fails the call that ran it, and cuGetErrorString then gives that thread the report.
#include "jit/launch/driver.h"

#include <elf.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>

#include "jit/support/file.h"
#include "jit/support/hash.h"
#include "jit/target/gpu_profile.h"
#include "test/simulator/grid.h"
#include "test/simulator/tensor_map.h"

namespace kiln::sim {
namespace {

constexpr u32 default_shared_limit = 48 << 10;
constexpr std::size_t most_ptx_bytes = 1 << 28;

// A call that the real driver would refuse with this result.
struct Refusal {
  CUresult result;
  std::string reason;
};

void require(bool holds, const char* rule, CUresult result = CUDA_ERROR_INVALID_VALUE) {
  if (!holds) throw Refusal{result, rule};
}

thread_local Refusal last_refusal{CUDA_SUCCESS, {}};
thread_local int context_depth = 0;

void require_context() {
  require(context_depth > 0, "the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
}

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct Stream;
using Work = std::function<void(Stream&)>;

struct GraphNode {
  Work work;
  CUDA_KERNEL_NODE_PARAMS shape;
};
using Graph = std::vector<GraphNode>;

struct Stream {
  std::mutex mutex;
  std::unique_ptr<Graph> capture;
  Footprint last_kernel;  // until anything else orders the stream
  u64 launches = 0;
};

struct Kernel {
  std::shared_ptr<const Program> program;
  const Function* entry = nullptr;
  std::atomic<u32> shared_limit = default_shared_limit;
  std::atomic<bool> allows_large_clusters = false;
};

struct Library {
  std::shared_ptr<const Program> program;
  std::list<Kernel> kernels;
};

struct Device {
  const GpuProfile gpu = gpu_named(setting("KILN_SIMULATED_GPU"));
  const u64 seed = std::strtoull(setting("KILN_SIMULATOR_SEED").c_str(), nullptr, 10);
  Stream default_stream;
  std::mutex mutex;
  std::map<CUdeviceptr, std::unique_ptr<Allocation>> allocations;
};

// Never destroyed: static destructors may still call the driver.
Device& device() {
  static Device& only = *new Device;
  return only;
}

// "sm_90a" is 90.
int compute_capability() { return std::atoi(std::string(arch_name(device().gpu.arch).substr(3)).c_str()); }

Stream& stream_of(CUstream handle) {
  const bool is_default = handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD;
  return is_default ? device().default_stream : *reinterpret_cast<Stream*>(handle);
}

void enqueue(CUstream handle, Work work, const CUDA_KERNEL_NODE_PARAMS& shape = {}) {
  Stream& stream = stream_of(handle);
  const std::lock_guard lock(stream.mutex);
  if (stream.capture == nullptr) return work(stream);
  stream.capture->push_back({std::move(work), shape});
}

void* checked(CUdeviceptr address, std::size_t bytes) {
  if (bytes != 0) allocation_around(address, bytes);
  return reinterpret_cast<void*>(address);
}

void enqueue_copy(void* to, const void* from, std::size_t bytes, CUstream handle) {
  enqueue(handle, [=](Stream& stream) {
    stream.last_kernel.clear();
    if (bytes != 0) std::memmove(to, from, bytes);
  });
}

// A cubin ends with its section headers or its program headers.
std::string ptx_path_of(const char* cubin) {
  Elf64_Ehdr file;
  std::memcpy(&file, cubin, sizeof file);
  const u64 bytes = std::max(file.e_shoff + u64{file.e_shnum} * file.e_shentsize,
                             file.e_phoff + u64{file.e_phnum} * file.e_phentsize);
  return fmt::format("{}/{}.ptx", setting("KILN_PTX_DIR"), hash_fields({{cubin, bytes}}).hex());
}

// Of a cubin whose PTX the compiler kept, or of PTX itself.
std::shared_ptr<const Program> load_program(const char* image) {
  if (std::strncmp(image, ELFMAG, SELFMAG) != 0) {
    require(std::strstr(image, ".version") != nullptr, "the image is neither a cubin nor PTX",
            CUDA_ERROR_INVALID_IMAGE);
    return std::make_shared<Program>("ptx", image);
  }
  const std::string path = ptx_path_of(image);
  std::string text;
  try {
    text = read_file(path, most_ptx_bytes);
  } catch (const Error& error) {
    throw Refusal{CUDA_ERROR_INVALID_IMAGE, error.what()};
  }
  return std::make_shared<Program>(path, std::move(text));
}

// By the rules of cuTensorMapEncodeTiled.
void set_map_address(CUtensorMap* opaque, TensorMap map, void* address) {
  static_assert(sizeof map <= sizeof *opaque);
  require_context();
  map.address = reinterpret_cast<u64>(address);
  require(reinterpret_cast<u64>(opaque) % 64 == 0, "a tensor map must be aligned to 64 bytes");
  require(map.address != 0 && map.address % 16 == 0, "a tensor must be aligned to 16 bytes");
  *opaque = {};
  std::memcpy(opaque, &map, sizeof map);
}

Launch describe_launch(const CUlaunchConfig& config, const Kernel& kernel, void** arguments) {
  const GpuProfile& gpu = device().gpu;
  Launch launch{kernel.program,
                kernel.entry,
                {{config.gridDimX, config.gridDimY, config.gridDimZ}},
                {{config.blockDimX, config.blockDimY, config.blockDimZ}},
                {},
                config.sharedMemBytes,
                false};
  for (const CUlaunchAttribute& attribute : std::span(config.attrs, config.numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      const auto& cluster = attribute.value.clusterDim;
      launch.cluster = {{cluster.x, cluster.y, cluster.z}};
    } else {
      require(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
              "the simulator does not know the launch attribute", CUDA_ERROR_NOT_SUPPORTED);
      launch.is_dependent =
          attribute.value.programmaticStreamSerializationAllowed != 0 && gpu.has(Feature::pdl);
    }
  }
  require(launch.grid.count() > 0 && config.gridDimX < 1U << 31 && config.gridDimY < 1 << 16 &&
              config.gridDimZ < 1 << 16,
          "the grid is empty or too large");
  require(launch.block.count() > 0 && launch.block.count() <= kernel.entry->max_threads,
          "the block is empty, or larger than the kernel's bound");
  require(launch.shared_bytes <= kernel.shared_limit,
          "the launch asks for more shared memory than is allowed");
  const u64 largest_cluster = !gpu.has(Feature::clusters) ? 1 : kernel.allows_large_clusters ? 16 : 8;
  require(launch.cluster.count() > 0 && launch.cluster.count() <= largest_cluster &&
              launch.clusters().count() * launch.cluster.count() == launch.grid.count(),
          "the cluster is too large, or does not divide the grid", CUDA_ERROR_INVALID_CLUSTER_SIZE);

  for (const Symbol* parameter : kernel.entry->parameters) {
    launch.parameters.resize(parameter->offset + parameter->bytes);
    std::memcpy(&launch.parameters[parameter->offset], *arguments++, parameter->bytes);
  }
  // No more than the kernel's bounds guarantee.
  const u64 by_shared = (gpu.block_shared_bytes + first_shared_byte) /
                        (kernel.program->module.dynamic_shared_start + launch.shared_bytes);
  launch.resident_blocks = gpu.sm_count * std::clamp<u64>(by_shared, 1, kernel.entry->min_blocks);
  return launch;
}

// Each has the name and the parameters of its member of Driver, and throws where that would fail.
namespace calls {

void init(unsigned /*flags*/) {
  try {
    device();
  } catch (const Error& error) {
    throw Refusal{CUDA_ERROR_NO_DEVICE, fmt::format("KILN_SIMULATED_GPU: {}", error.what())};
  }
}

void driver_version(int* version) { *version = CUDA_VERSION; }

void error_name(CUresult result, const char** name) {
  static constexpr std::pair<CUresult, const char*> names[] = {
      {CUDA_ERROR_INVALID_VALUE, "CUDA_ERROR_INVALID_VALUE"},
      {CUDA_ERROR_INVALID_IMAGE, "CUDA_ERROR_INVALID_IMAGE"},
      {CUDA_ERROR_OUT_OF_MEMORY, "CUDA_ERROR_OUT_OF_MEMORY"}};
  *name = "in the simulator";
  for (const auto& [code, text] : names) {
    if (code == result) *name = text;
  }
}

void error_string(CUresult result, const char** text) {
  *text = result == last_refusal.result ? last_refusal.reason.c_str() : "an earlier call failed";
}

void device_count(int* count) { *count = 1; }

void device_name(char* name, int length, CUdevice /*device*/) {
  std::snprintf(name, length, "simulated %s", device().gpu.name.c_str());
}

void device_attribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  const GpuProfile& gpu = device().gpu;
  const std::map<CUdevice_attribute, int> values{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, compute_capability() / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, compute_capability() % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, gpu.sm_count},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, gpu.block_shared_bytes},
      {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, static_cast<int>(gpu.l2_bytes)}};
  require(values.contains(attribute), "the simulator does not know the attribute");
  *value = values.at(attribute);
}

void retain_primary_context(CUcontext* context, CUdevice /*device*/) {
  *context = reinterpret_cast<CUcontext>(&device());
}

void current_context(CUcontext* context) {
  *context = context_depth > 0 ? reinterpret_cast<CUcontext>(&device()) : nullptr;
}

void current_device(CUdevice* ordinal) {
  require_context();
  *ordinal = 0;
}

void push_context(CUcontext /*context*/) { ++context_depth; }

void pop_context(CUcontext* context) {
  require_context();
  current_context(context);
  --context_depth;
}

void load_library(CUlibrary* library, const void* image, CUjit_option* /*options*/, void** /*values*/,
                  unsigned /*count*/, CUlibraryOption* /*library_options*/, void** /*library_values*/,
                  unsigned /*library_count*/) {
  *library = reinterpret_cast<CUlibrary>(new Library{load_program(static_cast<const char*>(image))});
}

void unload_library(CUlibrary library) { delete reinterpret_cast<Library*>(library); }

void library_kernel(CUkernel* kernel, CUlibrary handle, const char* name) {
  Library& library = *reinterpret_cast<Library*>(handle);
  const auto& functions = library.program->module.functions;
  const auto found = functions.find(name);
  require(found != functions.end() && found->second.is_entry, "the module has no such kernel",
          CUDA_ERROR_NOT_FOUND);
  Kernel& added = library.kernels.emplace_back();
  added.program = library.program;
  added.entry = &found->second;
  *kernel = reinterpret_cast<CUkernel>(&added);
}

void kernel_param_info(CUkernel kernel, std::size_t index, std::size_t* offset, std::size_t* bytes) {
  const auto& parameters = reinterpret_cast<Kernel*>(kernel)->entry->parameters;
  require(index < parameters.size(), "the kernel has no such parameter");
  *offset = parameters[index]->offset;
  *bytes = parameters[index]->bytes;
}

void set_kernel_attribute(CUfunction_attribute attribute, int value, CUkernel handle, CUdevice /*device*/) {
  Kernel& kernel = *reinterpret_cast<Kernel*>(handle);
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED)
    kernel.allows_large_clusters = value != 0;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return;
  const u64 static_bytes = kernel.program->module.dynamic_shared_start - first_shared_byte;
  require(value >= 0 && value + static_bytes <= static_cast<u64>(device().gpu.block_shared_bytes),
          "the GPU has less shared memory");
  kernel.shared_limit = value;
}

void encode_tensor_map(CUtensorMap* opaque, CUtensorMapDataType type, cuuint32_t rank, void* address,
                       const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                       const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                       CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  require(device().gpu.has(Feature::tma), "the GPU has no TMA", CUDA_ERROR_NOT_SUPPORTED);
  require(rank >= 1 && rank <= 5, "a tensor map has 1 to 5 axes");
  require(type <= CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE &&
              swizzle <= CU_TENSOR_MAP_SWIZZLE_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
              std::count(steps, steps + rank, 1) == rank,
          "the simulator does not know this kind of tensor map", CUDA_ERROR_NOT_SUPPORTED);
  // In the order of CUtensorMapDataType.
  constexpr u8 element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
  TensorMap map{.element_bytes = element_bytes[type],
                .rank = static_cast<u8>(rank),
                .swizzle_bytes = static_cast<u8>(16 << swizzle)};
  for (cuuint32_t axis = 0; axis < rank; ++axis) {
    require(extents[axis] >= 1 && extents[axis] <= u64{1} << 32, "a tensor's extents are from 1 to 2^32");
    require(box[axis] >= 1 && box[axis] <= 256, "a box's extents are from 1 to 256");
    require(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < u64{1} << 40),
            "strides are multiples of 16 bytes, below 2^40");
    map.extents[axis] = extents[axis];
    map.strides[axis] = axis == 0 ? map.element_bytes : strides[axis - 1];
    map.box[axis] = box[axis];
  }
  const u32 box_width = box[0] * map.element_bytes;
  require(box_width % 16 == 0 && (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box_width <= map.swizzle_bytes),
          "a box's rows are multiples of 16 bytes, and no wider than the swizzle");
  set_map_address(opaque, map, address);
}

void replace_tensor_map_address(CUtensorMap* opaque, void* address) {
  set_map_address(opaque, *reinterpret_cast<TensorMap*>(opaque), address);
}

void launch_kernel(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** extra) {
  require_context();
  require(extra == nullptr, "the simulator takes parameters one by one", CUDA_ERROR_NOT_SUPPORTED);
  const Launch launch = describe_launch(*config, *reinterpret_cast<Kernel*>(kernel), arguments);
  enqueue(config->hStream,
          [launch](Stream& stream) {
            // Counted by stream, so that other threads do not change the schedule.
            const u64 seed = device().seed << 32 | stream.launches++;
            stream.last_kernel = Grid(launch, seed, std::move(stream.last_kernel)).run();
          },
          {kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX, config->blockDimY,
           config->blockDimZ, config->sharedMemBytes});
}

void allocate(CUdeviceptr* address, std::size_t bytes) {
  require_context();
  require(bytes > 0, "an allocation cannot be empty");
  auto allocation = std::make_unique<Allocation>(bytes);
  *address = reinterpret_cast<CUdeviceptr>(allocation->data());
  const std::lock_guard lock(device().mutex);
  device().allocations[*address] = std::move(allocation);
}

void free(CUdeviceptr address) {
  const std::lock_guard lock(device().mutex);
  require(device().allocations.erase(address) == 1, "no allocation starts at the address");
}

void copy_to_device(CUdeviceptr to, const void* from, std::size_t bytes, CUstream stream) {
  enqueue_copy(checked(to, bytes), from, bytes, stream);
}

void copy_to_host(void* to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  enqueue_copy(to, checked(from, bytes), bytes, stream);
}

void copy_on_device(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream stream) {
  enqueue_copy(checked(to, bytes), checked(from, bytes), bytes, stream);
}

void fill_bytes(CUdeviceptr to, unsigned char byte, std::size_t bytes, CUstream handle) {
  enqueue(handle, [=, place = checked(to, bytes)](Stream& stream) {
    stream.last_kernel.clear();
    std::memset(place, byte, bytes);
  });
}

void create_stream(CUstream* stream, unsigned /*flags*/) {
  require_context();
  *stream = reinterpret_cast<CUstream>(new Stream);
}

void destroy_stream(CUstream stream) { delete reinterpret_cast<Stream*>(stream); }

void synchronize_stream(CUstream handle) {
  Stream& stream = stream_of(handle);
  const std::lock_guard lock(stream.mutex);
  require(stream.capture == nullptr, "the stream is capturing", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  stream.last_kernel.clear();
}

void begin_capture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  stream_of(stream).capture = std::make_unique<Graph>();
}
void end_capture(CUstream stream, CUgraph* graph) {
  *graph = reinterpret_cast<CUgraph>(stream_of(stream).capture.release());
}
void swap_capture_mode(CUstreamCaptureMode* /*mode*/) {}

void graph_nodes(CUgraph handle, CUgraphNode* nodes, std::size_t* count) {
  Graph& graph = *reinterpret_cast<Graph*>(handle);
  *count = nodes == nullptr ? graph.size() : std::min(*count, graph.size());
  for (std::size_t i = 0; nodes != nullptr && i < *count; ++i)
    nodes[i] = reinterpret_cast<CUgraphNode>(&graph[i]);
}

void kernel_node_params(CUgraphNode node, CUDA_KERNEL_NODE_PARAMS* shape) {
  *shape = reinterpret_cast<GraphNode*>(node)->shape;
}

void instantiate_graph(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  *executable = reinterpret_cast<CUgraphExec>(new Graph(*reinterpret_cast<Graph*>(graph)));
}

void launch_graph(CUgraphExec executable, CUstream stream) {
  for (const GraphNode& node : *reinterpret_cast<Graph*>(executable)) enqueue(stream, node.work, node.shape);
}

void destroy_graph(CUgraph graph) { delete reinterpret_cast<Graph*>(graph); }
void destroy_graph_exec(CUgraphExec executable) { delete reinterpret_cast<Graph*>(executable); }

// There is no time here.
void create_event(CUevent* event, unsigned /*flags*/) { *event = reinterpret_cast<CUevent>(&device()); }
void destroy_event(CUevent /*event*/) {}
void record_event(CUevent /*event*/, CUstream /*stream*/) {}
void elapsed_time(float* /*milliseconds*/, CUevent /*start*/, CUevent /*end*/) {
  throw Refusal{CUDA_ERROR_NOT_SUPPORTED, "a simulated GPU cannot time anything"};
}

}  // namespace calls

template <auto Call, class... Arguments>
CUresult guarded(Arguments... arguments) {
  try {
    Call(arguments...);
    return CUDA_SUCCESS;
  } catch (const Refusal& refusal) {
    last_refusal = refusal;
  } catch (const std::bad_alloc&) {
    last_refusal = {CUDA_ERROR_OUT_OF_MEMORY, "the simulated GPU is out of memory"};
  } catch (const std::exception& error) {
    last_refusal = {CUDA_ERROR_LAUNCH_FAILED, error.what()};
  }
  return last_refusal.result;
}

void* find_function(std::string_view name) {
#define KILN_OFFER(function, version, member) \
  if (name == #function) return reinterpret_cast<void*>(PFN_##function##_v##version{guarded<calls::member>});
  KILN_DRIVER_FUNCTIONS(KILN_OFFER)
#undef KILN_OFFER
  return nullptr;
}

}  // namespace
}  // namespace kiln::sim

extern "C" {

// What tells Kiln that this driver is the simulator.
[[gnu::visibility("default")]] extern const bool kiln_simulator = true;

// For tests that hand kernels the tensors of a PyTorch that has no CUDA.
[[gnu::visibility("default")]] void kiln_simulator_adopt(std::uintptr_t address, std::size_t bytes) {
  kiln::sim::adopt_host_memory(address, bytes);
}

[[gnu::visibility("default")]] CUresult cuDriverGetVersion(int* version) {
  return kiln::sim::guarded<kiln::sim::calls::driver_version>(version);
}

[[gnu::visibility("default")]] CUresult cuGetProcAddress_v2(const char* name, void** function,
                                                            int /*version*/, cuuint64_t /*flags*/,
                                                            CUdriverProcAddressQueryResult* /*status*/) {
  *function = kiln::sim::find_function(name);
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
}
