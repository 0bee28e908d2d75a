// The functions of the recording driver.
#include "test/support/recorder.h"

#include <elf.h>

#include <algorithm>

#include "jit/compile/cubin.h"

namespace kiln {
namespace {

constexpr unsigned default_shared_limit = 48 << 10;
constexpr int opt_in_shared_limit = 227 << 10;

Recorder* active = nullptr;

// A stack of devices, whose top is current.
thread_local std::array<int, 8> contexts;
thread_local std::size_t context_depth = 0;

bool is_aligned(const void* address, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

CUresult check_map_address(const CUtensorMap* map, const void* address) {
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  const bool valid = is_aligned(map, 64) && address != nullptr && is_aligned(address, 16);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

struct Recorder::Calls {
  static CUresult device_attribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    const std::map<CUdevice_attribute, int> values{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, active->major_version.at(device)},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, opt_in_shared_limit},
        {CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE, 50 << 20}};
    *value = values.at(attribute);
    return CUDA_SUCCESS;
  }

  static CUresult current_device(CUdevice* device) {
    if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
    *device = contexts[context_depth - 1];
    return CUDA_SUCCESS;
  }

  static CUresult push_context(CUcontext context) {
    const std::lock_guard lock(active->mutex_);
    ++active->contexts_pushed;
    contexts.at(context_depth++) = static_cast<int>(reinterpret_cast<std::uintptr_t>(context)) - 1;
    return CUDA_SUCCESS;
  }

  static CUresult load_library(CUlibrary* library, const void* code, CUjit_option* /*options*/,
                               void** /*values*/, unsigned /*count*/, CUlibraryOption* /*library_options*/,
                               void** /*library_values*/, unsigned /*library_count*/) {
    const std::lock_guard lock(active->mutex_);
    if (!active->load_results.empty()) {
      const CUresult result = active->load_results.front();
      active->load_results.pop_front();
      if (result != CUDA_SUCCESS) return result;
    }
    if (std::strncmp(static_cast<const char*>(code), ELFMAG, SELFMAG) != 0) return CUDA_ERROR_INVALID_IMAGE;
    const auto* file = static_cast<const Elf64_Ehdr*>(code);
    const std::string cubin(static_cast<const char*>(code),
                            file->e_shoff + file->e_shnum * sizeof(Elf64_Shdr));
    *library = reinterpret_cast<CUlibrary>(&active->loaded_.emplace_back(Library{cubin}));
    ++active->libraries;
    return CUDA_SUCCESS;
  }

  static CUresult library_kernel(CUkernel* kernel, CUlibrary handle, const char* entry) {
    auto* library = reinterpret_cast<Library*>(handle);
    const auto sizes = parameter_sizes(library->cubin, entry);
    if (!sizes) return CUDA_ERROR_NOT_FOUND;
    library->entry = entry;
    library->param_bytes = sizes->front();
    *kernel = reinterpret_cast<CUkernel>(library);
    return CUDA_SUCCESS;
  }

  static CUresult set_kernel_attribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                                       CUdevice device) {
    const std::lock_guard lock(active->mutex_);
    ++active->attributes_set;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
    if (value > opt_in_shared_limit) return CUDA_ERROR_INVALID_VALUE;
    reinterpret_cast<Library*>(kernel)->shared_bytes[device] = value;
    return CUDA_SUCCESS;
  }

  static CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                    void* address, const cuuint64_t* extents, const cuuint64_t* strides,
                                    const cuuint32_t* box, const cuuint32_t* steps,
                                    CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                    CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    if (const CUresult result = check_map_address(map, address)) return result;
    if (rank < 1 || rank > 5 || type > CU_TENSOR_MAP_DATA_TYPE_UINT32) return CUDA_ERROR_INVALID_VALUE;
    RecordedMap recorded{.address = reinterpret_cast<std::uintptr_t>(address)};
    recorded.element_bytes = 1 << type;
    recorded.swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
    recorded.l2_promotion_bytes = promotion == CU_TENSOR_MAP_L2_PROMOTION_NONE ? 0 : 32 << promotion;
    const unsigned row_bytes = box[0] * recorded.element_bytes;
    bool valid = interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE &&
                 row_bytes % 16 == 0 && (recorded.swizzle_bytes == 0 || row_bytes <= recorded.swizzle_bytes);
    for (cuuint32_t axis = 0; axis < rank; ++axis) {
      valid = valid && extents[axis] >= 1 && extents[axis] <= 1ULL << 32 && box[axis] >= 1 &&
              box[axis] <= 256 && steps[axis] == 1;
      recorded.extents[axis] = extents[axis];
      recorded.box[axis] = box[axis];
      if (axis + 1 == rank) break;
      valid = valid && strides[axis] % 16 == 0 && strides[axis] < 1ULL << 40;
      recorded.byte_strides[axis] = strides[axis];
    }
    if (!valid) return CUDA_ERROR_INVALID_VALUE;
    *map = {};
    std::memcpy(map, &recorded, sizeof recorded);
    const std::lock_guard lock(active->mutex_);
    if (active->recording) active->encoded.push_back(recorded);
    return CUDA_SUCCESS;
  }

  static CUresult replace_tensor_map_address(CUtensorMap* map, void* address) {
    if (const CUresult result = check_map_address(map, address)) return result;
    std::memcpy(map, &address, sizeof address);
    const std::lock_guard lock(active->mutex_);
    ++active->moved_maps;
    return CUDA_SUCCESS;
  }

  static CUresult launch_kernel(const CUlaunchConfig* config, CUfunction function, void** arguments,
                                void** extra) {
    RecordedLaunch launch{.grid = {config->gridDimX, config->gridDimY, config->gridDimZ},
                          .threads = config->blockDimX * config->blockDimY * config->blockDimZ,
                          .shared_bytes = config->sharedMemBytes,
                          .stream = config->hStream};
    if (const CUresult result = current_device(&launch.device)) return result;
    for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
      if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION)
        launch.cluster = attribute.value.clusterDim.x;
      if (attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
        launch.dependent = attribute.value.programmaticStreamSerializationAllowed != 0;
      }
    }
    const std::lock_guard lock(active->mutex_);
    const auto& library = *reinterpret_cast<Library*>(function);
    const auto allowed = library.shared_bytes.find(launch.device);
    if (extra != nullptr || std::count(launch.grid.begin(), launch.grid.end(), 0) != 0 ||
        launch.shared_bytes >
            (allowed != library.shared_bytes.end() ? allowed->second : default_shared_limit)) {
      return CUDA_ERROR_INVALID_VALUE;
    }
    if (launch.grid[0] % launch.cluster.value_or(1) != 0 ||
        launch.cluster.value_or(1) > active->largest_cluster)
      return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    if (!active->recording) return CUDA_SUCCESS;
    launch.entry = library.entry;
    launch.params.assign(static_cast<const char*>(arguments[0]), library.param_bytes);
    active->launches.push_back(std::move(launch));
    return CUDA_SUCCESS;
  }

  template <class T, class Value>
  static CUresult answer(T* place, Value value) {
    *place = value;
    return CUDA_SUCCESS;
  }

  static Driver table() {
    Driver driver;
    driver.driver_version = [](int* version) { return answer(version, 12040); };
    driver.error_name = [](CUresult, const char** name) { return answer(name, "CUDA_ERROR_RECORDED"); };
    driver.error_string = [](CUresult, const char** text) { return answer(text, "the recorder says no"); };
    driver.device_count = [](int* count) { return answer(count, 2); };
    driver.device_name = [](char* name, int size, CUdevice) {
      std::strncpy(name, "NVIDIA H100 80GB HBM3", size);
      return CUDA_SUCCESS;
    };
    driver.retain_primary_context = [](CUcontext* context, CUdevice device) {
      return answer(context, reinterpret_cast<CUcontext>(static_cast<std::uintptr_t>(device) + 1));
    };
    driver.pop_context = [](CUcontext*) { return answer(&context_depth, context_depth - 1); };
    driver.unload_library = [](CUlibrary) { return answer(&active->libraries, active->libraries - 1); };
    driver.kernel_param_info = [](CUkernel kernel, std::size_t, std::size_t*, std::size_t* bytes) {
      return answer(bytes, reinterpret_cast<Library*>(kernel)->param_bytes);
    };
    driver.swap_capture_mode = [](CUstreamCaptureMode*) { return CUDA_SUCCESS; };
    driver.device_attribute = device_attribute;
    driver.current_context = [](CUcontext* context) {
      *context = context_depth == 0 ? nullptr : reinterpret_cast<CUcontext>(&context_depth);
      return CUDA_SUCCESS;
    };
    driver.current_device = current_device;
    driver.push_context = push_context;
    driver.load_library = load_library;
    driver.library_kernel = library_kernel;
    driver.set_kernel_attribute = set_kernel_attribute;
    driver.encode_tensor_map = encode_tensor_map;
    driver.replace_tensor_map_address = replace_tensor_map_address;
    driver.launch_kernel = launch_kernel;
    return driver;
  }
};

Recorder::Recorder(const VendorLibrary* vendor) {
  active = this;
  set_thread_device(0);
  machine_.emplace(Calls::table(), vendor);
}

Recorder::~Recorder() { active = nullptr; }

void Recorder::set_thread_device(int device) {
  contexts[0] = device;
  context_depth = device >= 0 ? 1 : 0;
}

}  // namespace kiln
