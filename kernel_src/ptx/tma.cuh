// The Tensor Memory Accelerator (TMA): copies boxes of a tensor map between global and shared memory.
#pragma once

#include "ptx/mbarrier.cuh"

namespace kiln {

// The first element of a box, innermost axis first. Axes from Rank up are not used.
template <int Rank>
struct Box {
  static_assert(Rank >= 2 && Rank <= 5);

  Box moved(int columns) const { return {at[0] + columns, at[1], at[2], at[3], at[4]}; }

  int at[5];
};

// How long L2 should keep what a copy touches.
enum class Reuse { normal, once };

template <Reuse Expected>
u64 cache_policy() {
  u64 policy;
  if constexpr (Expected == Reuse::once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// One instruction for each rank. In `before` and `after`, the further operands are %6 and up.
#define KILN_BOX_ASM(rank, coordinates, name, before, after, ...)                             \
  if constexpr (Rank == rank)                                                                 \
  asm volatile(name #rank before "[%0, {" coordinates "}]" after ::"l"(&map), "r"(box.at[0]), \
               "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[3]), "r"(box.at[4]), __VA_ARGS__    \
               : "memory")
#define KILN_BOX_INSTRUCTION(...)                 \
  KILN_BOX_ASM(2, "%1, %2", __VA_ARGS__);         \
  KILN_BOX_ASM(3, "%1, %2, %3", __VA_ARGS__);     \
  KILN_BOX_ASM(4, "%1, %2, %3, %4", __VA_ARGS__); \
  KILN_BOX_ASM(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

// On SM120, ptxas makes a function call of a copy that may go to another block.
#if __CUDA_ARCH__ >= 1200
#define KILN_OWN_SHARED "shared::cta"
#else
#define KILN_OWN_SHARED "shared::cluster"
#endif

template <Reuse Expected = Reuse::normal, int Rank>
void tma_load(u32 destination, const TensorMap& map, const Box<Rank>& box, Mbarrier& full) {
  KILN_BOX_INSTRUCTION("cp.async.bulk.tensor.",
                       "d." KILN_OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%6], ",
                       ", [%7], %8;", "r"(destination), "r"(full.address()), "l"(cache_policy<Expected>()));
}

// Delivers the box to the same place, and signals the same barrier, in each block whose bit is set.
template <Reuse Expected = Reuse::normal, int Rank>
void tma_load_multicast(u32 destination, const TensorMap& map, const Box<Rank>& box, Mbarrier& full,
                        u16 blocks) {
  KILN_BOX_INSTRUCTION(
      "cp.async.bulk.tensor.",
      "d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint [%6], ",
      ", [%7], %8, %9;", "r"(destination), "r"(full.address()), "h"(blocks), "l"(cache_policy<Expected>()));
}

// Brings the box into L2. L2 is coherent, so this is safe while an earlier kernel still writes the tensor.
template <Reuse Expected = Reuse::normal, int Rank>
void tma_prefetch(const TensorMap& map, const Box<Rank>& box) {
  KILN_BOX_INSTRUCTION("cp.async.bulk.prefetch.tensor.", "d.L2.global.L2::cache_hint ", ", %6;",
                       "l"(cache_policy<Expected>()));
}

// What lies outside the tensor is not written, except to fill the last 16 bytes of a row.
template <int Rank>
void tma_store(const TensorMap& map, const Box<Rank>& box, u32 source) {
  KILN_BOX_INSTRUCTION("cp.async.bulk.tensor.", "d.global.shared::cta.bulk_group ", ", [%6];", "r"(source));
}

#undef KILN_BOX_INSTRUCTION
#undef KILN_BOX_ASM
#undef KILN_OWN_SHARED

// Without a tensor map. Addresses and sizes are multiples of 16 bytes.
inline void bulk_load(u32 destination, const void* source, int bytes, Mbarrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(full.address())
      : "memory");
}

// One lane of the warp starts a store that adds atomically to each float.
inline void bulk_reduce_add_if(bool condition, float* destination, u32 source, int bytes) {
  asm volatile(
      "{.reg .pred p; elect.sync _|p, 0xffffffff; setp.ne.and.b32 p, %0, 0, p;"
      "@p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%1], [%2], %3;}" ::"r"(int{condition}),
      "l"(destination), "r"(source), "r"(bytes)
      : "memory");
}

inline void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the latest Pending commits of this thread have read their shared memory.
template <int Pending>
void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

inline void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

}  // namespace kiln
