// Runs the reference's tasks as kernels, which are compiled once in a process.
#pragma once

#include "jit/compile/compiler.h"
#include "jit/launch/device_handles.h"
#include "jit/reference/processor.h"

namespace kiln::reference {

KernelSource source_of(const TaskInfo& task, Arch arch);

// Has a stream of its own, on the calling thread's device (see ensure_context).
class GpuProcessor final : public Processor {
 public:
  GpuProcessor();

  const GpuProfile& profile() const { return profile_; }
  const DeviceStream& stream() const { return stream_; }

  Memory allocate(std::size_t bytes) override;
  void fill(u8* place, u8 byte, std::size_t bytes) override;
  void upload(u8* place, const void* host, std::size_t bytes) override;
  void download(void* host, const u8* place, std::size_t bytes) override;
  void copy(u8* to, const u8* from, std::size_t bytes);

 private:
  void start(const TaskInfo& task, const void* job, i64 count) override;

  const Driver& driver_;
  int device_;
  GpuProfile profile_;
  DeviceStream stream_;
};

}  // namespace kiln::reference
