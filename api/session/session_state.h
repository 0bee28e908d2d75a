// What a session and its plans share.
#pragma once

#include <atomic>
#include <mutex>
#include <optional>

#include "api/session/access.h"
#include "api/session/key_locks.h"
#include "api/session/pin_book.h"
#include "api/session/recent_plans.h"
#include "api/session/recording.h"
#include "jit/launch/machine.h"

namespace kiln {

// Safe to share between threads.
struct Session::State {
  explicit State(const SessionOptions& options);

  // Replaces the system's machine, which is otherwise opened when it is first needed.
  void use(Machine& machine) { given_machine_ = &machine; }
  Machine& machine() const { return given_machine_ != nullptr ? *given_machine_ : system_machine(); }

  // The GPU that was named, or else that of `device` at the first call.
  const GpuProfile& gpu(int device = current_device);

  const Logger log;
  const Mode mode;
  const bool may_compile;
  const bool gpu_is_named;
  Store store;
  PinBook pins{store, log};
  RecentPlans recent;
  KeyLocks compiling;
  Recording recording{log};
  std::atomic<std::int64_t> hits = 0, misses = 0, compiles = 0;

 private:
  Machine* given_machine_ = nullptr;
  std::mutex gpu_mutex_;
  std::optional<GpuProfile> gpu_;
};

using SessionState = SessionAccess::SessionState;

}  // namespace kiln
