// Lets one of a session's threads work on a key at a time, where the cache has no folder to lock in.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <set>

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

}  // namespace kiln
