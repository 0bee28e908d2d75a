// A CUDA driver with two H100s that runs nothing, checks its arguments by the rules of cuda.h, and keeps
// what it was asked.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "jit/launch/machine.h"

namespace kiln {

// What this driver puts in a CUtensorMap.
struct RecordedMap {
  std::uintptr_t address;
  std::array<std::uint64_t, 5> extents;
  std::array<std::uint64_t, 4> byte_strides;
  std::array<std::uint16_t, 5> box;
  std::uint16_t element_bytes, swizzle_bytes, l2_promotion_bytes;

  bool operator==(const RecordedMap&) const = default;
};

struct RecordedLaunch {
  std::string entry;
  std::array<unsigned, 3> grid;
  unsigned threads;
  unsigned shared_bytes;
  std::optional<unsigned> cluster;  // if it had the attribute
  bool dependent;
  CUstream stream;
  int device;
  std::string params;

  template <class T>
  T param(int offset) const {
    T value;
    std::memcpy(&value, &params.at(offset), sizeof value);
    return value;
  }
  bool operator==(const RecordedLaunch&) const = default;
};

// A driver's functions take no object, so only one recorder may exist at a time.
class Recorder {
 public:
  explicit Recorder(const VendorLibrary* vendor = nullptr);
  ~Recorder();

  Machine& machine() { return *machine_; }
  // Gives the calling thread this device's context, or none for -1. The thread that made the recorder
  // starts on device 0, and others with none.
  static void set_thread_device(int device);

  // What a test may set.
  std::array<int, 2> major_version{9, 9};
  std::deque<CUresult> load_results;  // for the next loads
  unsigned largest_cluster = 16;      // as in a green context
  bool recording = true;              // otherwise launches and maps use no heap, and are not kept

  // What it was asked.
  std::vector<RecordedLaunch> launches;
  std::vector<RecordedMap> encoded;
  int moved_maps = 0;
  int libraries = 0;  // loaded now
  int attributes_set = 0;
  int contexts_pushed = 0;

 private:
  struct Calls;
  struct Library {
    std::string cubin;
    std::string entry;
    std::size_t param_bytes = 0;
    std::map<int, unsigned> shared_bytes;  // by device
  };

  std::mutex mutex_;
  std::deque<Library> loaded_;
  std::optional<Machine> machine_;
};

// A made-up device address or stream.
inline const void* fake_address(std::uintptr_t address) { return reinterpret_cast<const void*>(address); }
inline CUstream fake_stream(std::uintptr_t number) { return reinterpret_cast<CUstream>(number); }

}  // namespace kiln
