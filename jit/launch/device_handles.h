// Owners of device memory, streams, events and CUDA graphs, in the calling thread's context.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "jit/launch/machine.h"

namespace kiln {

// The thread's device. A thread that has none is given device 0's primary context, and keeps it.
int ensure_context(Machine& machine);

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

template <class Object>
using DriverHandle = std::unique_ptr<Object, CUresult (*)(Object*)>;

// Does not wait for the default stream, so threads that have one each do not hold one another up.
class DeviceStream {
 public:
  explicit DeviceStream(const Driver& driver);

  const Driver& driver() const { return driver_; }
  CUstream get() const { return handle_.get(); }
  void synchronize() const;

 private:
  const Driver& driver_;
  DriverHandle<CUstream_st> handle_;
};

// Aligned to 256 bytes. It waits for the stream, which must outlive it, before it frees the memory.
class DeviceBuffer {
 public:
  DeviceBuffer(const DeviceStream& stream, std::size_t bytes);
  DeviceBuffer(const DeviceBuffer&) = delete;
  DeviceBuffer& operator=(const DeviceBuffer&) = delete;
  ~DeviceBuffer();

  void* data() const { return reinterpret_cast<void*>(address_); }

 private:
  const DeviceStream& stream_;
  CUdeviceptr address_ = 0;
};

class DeviceEvent {
 public:
  // Records a new event at the stream's end.
  explicit DeviceEvent(const DeviceStream& stream);

  // Both events must have happened.
  double microseconds_since(const DeviceEvent& start) const;

 private:
  const Driver& driver_;
  DriverHandle<CUevent_st> handle_;
};

// Lets this thread allocate, and wait for streams of its own, without ending a capture that is under way.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) { driver_.swap_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.swap_capture_mode(&mode_); }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

class DeviceGraph {
 public:
  // Captures what `enqueue` puts on the stream. Other threads may go on with any work meanwhile.
  DeviceGraph(const DeviceStream& stream, const std::function<void()>& enqueue);

  CUgraph get() const { return graph_.get(); }
  void replay() const;

 private:
  const DeviceStream& stream_;
  DriverHandle<CUgraph_st> graph_;
  DriverHandle<CUgraphExec_st> executable_;
};

}  // namespace kiln
