// Creates and releases the driver's objects.
#include "jit/launch/device_handles.h"

#include <algorithm>

#include "jit/support/format.h"

namespace kiln {

int ensure_context(Machine& machine) {
  const int device = machine.thread_device();
  if (device != -1) return device;
  const Driver& driver = machine.driver();
  driver.check(driver.push_context(machine.primary_context(0)), "opening the GPU");
  return 0;
}

DeviceStream::DeviceStream(const Driver& driver) : driver_(driver), handle_(nullptr, driver.destroy_stream) {
  CUstream stream = nullptr;
  driver.check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  handle_.reset(stream);
}

void DeviceStream::synchronize() const {
  driver_.check(driver_.synchronize_stream(get()), "waiting for the GPU");
}

DeviceBuffer::DeviceBuffer(const DeviceStream& stream, std::size_t bytes) : stream_(stream) {
  // The driver refuses 0 bytes.
  stream.driver().check(stream.driver().allocate(&address_, std::max<std::size_t>(bytes, 1)),
                        fmt::format("allocating {} bytes on the GPU", bytes));
}

DeviceBuffer::~DeviceBuffer() {
  stream_.driver().synchronize_stream(stream_.get());
  stream_.driver().free(address_);
}

DeviceEvent::DeviceEvent(const DeviceStream& stream)
    : driver_(stream.driver()), handle_(nullptr, driver_.destroy_event) {
  CUevent event = nullptr;
  driver_.check(driver_.create_event(&event, CU_EVENT_DEFAULT), "creating an event");
  handle_.reset(event);
  driver_.check(driver_.record_event(event, stream.get()), "recording an event");
}

double DeviceEvent::microseconds_since(const DeviceEvent& start) const {
  float milliseconds = 0;
  driver_.check(driver_.elapsed_time(&milliseconds, start.handle_.get(), handle_.get()), "reading a timer");
  return milliseconds * 1000.0;
}

DeviceGraph::DeviceGraph(const DeviceStream& stream, const std::function<void()>& enqueue)
    : stream_(stream),
      graph_(nullptr, stream.driver().destroy_graph),
      executable_(nullptr, stream.driver().destroy_graph_exec) {
  const Driver& driver = stream.driver();
  const auto end_capture = [&] {
    CUgraph graph = nullptr;
    const CUresult result = driver.end_capture(stream.get(), &graph);
    graph_.reset(graph);
    return result;
  };
  driver.check(driver.begin_capture(stream.get(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL), "starting a capture");
  try {
    enqueue();
  } catch (...) {
    end_capture();
    throw;
  }
  driver.check(end_capture(), "ending a capture");
  CUgraphExec executable = nullptr;
  driver.check(driver.instantiate_graph(&executable, graph_.get(), 0), "instantiating a CUDA graph");
  executable_.reset(executable);
}

void DeviceGraph::replay() const {
  const Driver& driver = stream_.driver();
  driver.check(driver.launch_graph(executable_.get(), stream_.get()), "replaying a CUDA graph");
}

}  // namespace kiln
