// Warpgroups take turns to issue their wgmmas, so that one's other work runs under another's wgmmas.
#pragma once

#include "ptx/thread.cuh"
#include "tile/named_barrier.cuh"

namespace kiln {

template <int Groups>
class PingPongBarrier {
 public:
  explicit PingPongBarrier(int group) : group_(group) {}

  // Gives the first turn to the first warpgroup.
  void begin() const {
    if (group_ == Groups - 1) pass();
  }
  void wait() const {
    if constexpr (Groups > 1) barrier_sync(NamedBarrier::pingpong + group_, 2 * warpgroup_threads);
  }
  void pass() const {
    if constexpr (Groups > 1)
      barrier_arrive(group_ == Groups - 1 ? NamedBarrier::pingpong : NamedBarrier::pingpong + 1 + group_,
                     2 * warpgroup_threads);
  }

 private:
  int group_;
};

}  // namespace kiln
