// The barriers of a block and of a cluster, and the mbarrier.
#pragma once

#include <string>

#include "test/simulator/races.h"

namespace kiln::sim {

// What all kinds share: arrivals gather in a phase, and those who wait for it learn what the arrivals knew.
struct Phases {
  void complete() {
    completed = gathered;
    ++phase;
  }

  u32 phase = 0;  // so many are complete
  Clock gathered, completed;
};

// What a warp learns from its bar.sync. It is handed over at once, since other warps may complete further
// phases before this one runs again.
struct BarrierWait {
  bool is_over = false;
  Clock clock;
};

// Of bar.sync or of barrier.cluster. It counts whole warps.
struct WarpBarrier : Phases {
  // `live` is the number of warps that have not exited.
  void complete_if_full(u32 live);

  u32 arrived = 0;
  u32 expected = 0;  // 0: all that have not exited
  std::vector<BarrierWait*> waiters;
};

class Mbarrier : public Phases {
 public:
  Mbarrier(u32 actor, u32 address, i64 count);

  void arrive(i64 count);
  void expect_bytes(i64 bytes);
  // The time at which a copy or a tcgen05.commit that signals the current phase has completed.
  Epoch start_copy();
  void finish_copy(Epoch epoch, i64 bytes);
  // Whether the phase of this parity is complete. If so, `clock` acquires it.
  bool test(u32 parity, Clock& clock);
  bool has_unawaited_copy() const { return last_copy_ > observed_; }
  std::string describe() const;

 private:
  void complete_if_done();

  u32 actor_, address_;
  i64 expected_, pending_, bytes_ = 0;
  u32 observed_ = 0;   // so many phases have been seen to be complete
  u32 last_copy_ = 0;  // the time of the latest
};

}  // namespace kiln::sim
