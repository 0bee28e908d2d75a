// What a session and its plans share, and the calls that open a session and list, clear and explain plans.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include "api/session/access.h"
#include "api/session/pins.h"
#include "api/session/recording.h"
#include "cache/memory.h"
#include "jit/launch/machine.h"
#include "jit/support/hash.h"

namespace kiln {

class KeyLocks {
 public:
  // Waits until no other thread holds the key, and holds it for as long as the result lives.
  std::shared_ptr<void> lock(const Key& key) {
    std::unique_lock guard(mutex_);
    released_.wait(guard, [&] { return held_.insert(key).second; });
    guard.unlock();
    return {nullptr, [this, key](void* /*nothing*/) {
              const std::lock_guard releasing(mutex_);
              held_.erase(key);
              released_.notify_all();
            }};
  }

 private:
  std::mutex mutex_;
  std::condition_variable released_;
  std::set<Key> held_;
};

// Safe to share between threads.
struct Session::State {
  explicit State(const SessionOptions& options);

  // Replaces the system's machine, which is otherwise opened when it is first needed.
  void use(Machine& machine) { given_machine_ = &machine; }
  Machine& machine() const { return given_machine_ != nullptr ? *given_machine_ : system_machine(); }

  // The GPU that was named, or else that of `device` at the first call.
  const GpuProfile& gpu(int device = current_device);

  const SessionOptions opened_with;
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
