// The mbarrier: a barrier in shared memory that counts arrivals and the bytes of asynchronous copies.
#pragma once

#include "ptx/shared.cuh"

namespace kiln {

class Mbarrier {
 public:
  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  // Predicated, because after a branch the compiler must assume that the warp has diverged.
  void arrive_if(bool condition) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(address()),
        "r"(int{condition})
        : "memory");
  }

  // Arrives on the same barrier in block `rank` of the cluster.
  void arrive_remote(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(map_to_rank(address(), rank))
                 : "memory");
  }

  // The same, for a thread whose earlier work that block relies on. The default scope is one block.
  void arrive_for_cluster(int rank) {
    asm volatile(
        "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];" ::"r"(map_to_rank(address(), rank))
        : "memory");
  }

  void arrive_remote_if(bool condition, int rank) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
            map_to_rank(address(), rank)),
        "r"(int{condition})
        : "memory");
  }

  // Arrives once this thread's cp.async copies so far have landed.
  void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and keeps the phase open until copies have delivered `bytes`.
  void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Stores to `place` in block `rank` of the cluster, and delivers the bytes to the same barrier there.
  void store_async(float& place, float x, int rank) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::"r"(
                     map_to_rank(shared_address(&place), rank)),
                 "f"(x), "r"(map_to_rank(address(), rank))
                 : "memory");
  }

  // Waits for the phase of this parity to end. On a new barrier, parity 1 counts as ended.
  void wait(int parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
            address()),
        "r"(parity)
        : "memory");
  }

  // The counterpart of arrive_for_cluster.
  void wait_for_cluster(int parity) const {
    asm volatile(
        "{.reg .pred p; again: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], %1; "
        "@!p bra again;}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Whether wait() would return at once.
  bool test_wait(int parity) const {
    u32 ended;
    asm volatile(
        "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  u32 address() const { return shared_address(&state_); }

 private:
  u64 state_;
};

// Comes between initialising barriers and the synchronisation that lets others use them.
inline void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

}  // namespace kiln
