// Counts arrivals and bytes, and enforces the ISA's rules for an mbarrier's phases.
#include "test/simulator/barriers.h"

#include <cstdlib>

namespace kiln::sim {
namespace {

constexpr i64 most_mbarrier_count = (1 << 20) - 1;

}  // namespace

void WarpBarrier::complete_if_full(u32 live) {
  if (arrived == 0 || arrived < (expected != 0 ? expected : live)) return;
  complete();
  for (BarrierWait* wait : std::exchange(waiters, {})) *wait = {true, completed};
  arrived = 0;
}

Mbarrier::Mbarrier(u32 actor, u32 address, i64 count)
    : actor_(actor), address_(address), expected_(count), pending_(count) {
  if (count < 1 || count > most_mbarrier_count) fault("an mbarrier cannot expect {} arrivals", count);
}

void Mbarrier::arrive(i64 count) {
  if (observed_ < phase)
    fault("it arrives on {}, before any thread has waited for the phase before", describe());
  if (count > pending_) fault("it arrives {} times on {}", count, describe());
  pending_ -= count;
  complete_if_done();
}

void Mbarrier::expect_bytes(i64 bytes) {
  bytes_ += bytes;
  if (std::abs(bytes_) > most_mbarrier_count) fault("the tx-count overflows in {}", describe());
  complete_if_done();
}

Epoch Mbarrier::start_copy() { return {actor_, last_copy_ = phase + 1}; }

void Mbarrier::finish_copy(Epoch epoch, i64 bytes) {
  if (epoch.time != phase + 1)
    fault("the phase ended before its copy of {} bytes did, so too few were expected: {}", bytes, describe());
  expect_bytes(-bytes);
}

void Mbarrier::complete_if_done() {
  if (pending_ != 0 || bytes_ != 0) return;
  pending_ = expected_;
  gathered.advance({actor_, phase + 1});
  complete();
}

bool Mbarrier::test(u32 parity, Clock& clock) {
  if (parity % 2 == phase % 2) return false;
  observed_ = phase;
  if (!clock.has_seen({actor_, phase})) clock.join(completed);
  return true;
}

std::string Mbarrier::describe() const {
  return fmt::format("the mbarrier at {:#x} (in phase {}, with {} of {} arrivals and {} bytes to come)",
                     address_, phase, pending_, expected_, bytes_);
}

}  // namespace kiln::sim
