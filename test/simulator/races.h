// Finds races on shared memory with vector clocks, whichever order the warps happened to run in.
//
// An actor is a warp, one of its queues of asynchronous operations, or an mbarrier. An asynchronous operation
// touches memory as it is issued, but at a time of its queue or mbarrier that is still to come, and that only
// a wait makes known. So one run checks it against completing both at once and at the last moment.
#pragma once

#include <memory>
#include <vector>

#include "test/simulator/types.h"

namespace kiln::sim {

struct Epoch {
  u32 actor;
  u32 time;
};

// The latest time of each actor that is known to have passed.
class Clock {
 public:
  u32 time_of(u32 actor) const { return actor < seen_.size() ? seen_[actor] : 0; }
  bool has_seen(Epoch epoch) const { return time_of(epoch.actor) >= epoch.time; }
  // Whether a fence.proxy.async lies between it and now.
  bool has_fenced(Epoch epoch) const {
    return epoch.actor < fenced_.size() && fenced_[epoch.actor] >= epoch.time;
  }

  void advance(Epoch epoch);
  void join(const Clock& other);
  void fence_proxy() { fenced_ = seen_; }

 private:
  std::vector<u32> seen_, fenced_;
};

struct Access {
  Epoch epoch;
  int pc;
  bool writes = false;
  bool by_async_proxy = false;
};

// An earlier access that is not ordered before a new one.
struct Race {
  Access earlier;
  u32 offset;
  bool lacks_only_proxy_fence;
};

// The latest accesses to each 16 bytes. It keeps a few of each kind, so it may miss a race but invents none.
class AccessHistory {
 public:
  explicit AccessHistory(u32 bytes);

  std::optional<Race> record(u32 offset, u32 bytes, const Access& access, const Clock& clock);

 private:
  static constexpr u32 granule_bytes = 16, kept_writes = 4, kept_reads = 8;

  struct Cell {
    u32 time;
    u16 actor;
    u16 bytes;  // a bit for each
    u32 pc : 31;
    u32 by_async_proxy : 1;
  };
  struct Granule {
    Cell writes[kept_writes];
    Cell reads[kept_reads];
  };
  struct Counts {
    u8 writes = 0, reads = 0;
  };

  std::unique_ptr<Granule[]> granules_;
  std::vector<Counts> counts_;
};

}  // namespace kiln::sim
