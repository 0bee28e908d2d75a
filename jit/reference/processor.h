// What the reference runs on: the CPU, or a stream of a GPU. Both run the tasks of device/.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "jit/compile/compiler.h"
#include "jit/launch/device_handles.h"
#include "jit/reference/device/platform.cuh"

namespace kiln::reference {

// A processor's own memory, aligned to 256 bytes. The processor must outlive it.
using Memory = std::shared_ptr<u8>;

// A kind of task, without its type.
struct TaskInfo {
  const char* name;
  int job_bytes;
  int shared_bytes;  // 0 for a plain task
  void (*run_on_host)(const void* job);
  const CalledFunction* function;  // the user's, for a Call
};

template <class Task>
constexpr TaskInfo task_info(const CalledFunction* function = nullptr) {
  int shared_bytes = 0;
  if constexpr (BlockTask<Task>) shared_bytes = sizeof(typename Task::Shared);
  return {Task::name, sizeof(Job<Task>), shared_bytes,
          [](const void* job) { run_job(*static_cast<const Job<Task>*>(job)); }, function};
}

// For one thread at a time. Calls take effect in order, and only those that say so wait.
class Processor {
 public:
  virtual ~Processor() = default;

  virtual Memory allocate(std::size_t bytes) = 0;
  virtual void fill(u8* place, u8 byte, std::size_t bytes) = 0;
  // The host's side of these two is finished with when they return.
  virtual void upload(u8* place, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const u8* place, std::size_t bytes) = 0;

  template <class T>
  Memory copy_of(std::span<const T> items) {
    Memory memory = allocate(items.size_bytes());
    if (!items.empty()) upload(memory.get(), items.data(), items.size_bytes());
    return memory;
  }

  // Calls the task for each index from 0 to count - 1.
  template <class Task>
  void run(const Task& task, i64 count, const CalledFunction* function = nullptr) {
    const Job<Task> job{task, count};
    if (count > 0) start(task_info<Task>(function), &job, count);
  }

 private:
  virtual void start(const TaskInfo& task, const void* job, i64 count) = 0;
};

class CpuProcessor final : public Processor {
 public:
  Memory allocate(std::size_t bytes) override;
  void fill(u8* place, u8 byte, std::size_t bytes) override { std::memset(place, byte, bytes); }
  void upload(u8* place, const void* host, std::size_t bytes) override { std::memcpy(place, host, bytes); }
  void download(void* host, const u8* place, std::size_t bytes) override { std::memcpy(host, place, bytes); }

 private:
  void start(const TaskInfo& task, const void* job, i64 /*count*/) override { task.run_on_host(job); }
};

KernelSource source_of(const TaskInfo& task, Arch arch);
// The kernel of the task Call, which only a GPU can run.
KernelSource source_of(const CalledFunction& function, Arch arch);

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
