// A block's tensor memory, and the order of the tcgen05 operations that reach it.
//
// Those operations are asynchronous, and barriers do not order them by themselves. So each is checked against
// a clock of its own, which only tcgen05's waits and fences advance.
#pragma once

#include <map>
#include <string>

#include "test/simulator/layouts.h"
#include "test/simulator/races.h"

namespace kiln::sim {

struct TensorAccess {
  enum Kind { load, store, copy, operand, accumulator };

  bool writes() const { return kind != load && kind != operand; }

  Kind kind;
  Epoch epoch;
  int pc;
  u64 chain = 0;  // MMAs run in order if this is equal: the accumulator's address, shape and kind
};

class TensorMemory {
 public:
  static constexpr int lanes = 128, columns = 512;
  // What a warp of each block of a pair must execute.
  enum Collective { alloc, dealloc, relinquish_permit };

  static Cell locate(u32 address) {
    return {static_cast<int>(address >> 16), static_cast<int>(address & 0xffff)};
  }

  // The first column. Only a kernel that fits by itself is simulated, so it never waits.
  int allocate(u64 count);
  void relinquish() { may_allocate_ = false; }
  void free(u32 address, u64 count);
  bool is_in_use() const { return !allocations_.empty(); }

  // All of a kernel's instructions must name the same CTA group.
  void use_group(int blocks);

  // Records an access to a rectangle. Returns an earlier one that `clock` does not order before it.
  std::optional<TensorAccess> record(Cell first, Cell extents, const TensorAccess& access,
                                     const Clock& clock);
  // An access to these columns that `clock` does not show to be complete.
  std::optional<TensorAccess> find_pending(int first, int count, const Clock& clock) const;

  u32& at(int lane, int column) { return cells_[lane * columns + column]; }

  std::array<int, 3> collectives{};  // how many of each it has begun

 private:
  static constexpr int band_lanes = 16;  // the least that an instruction reaches

  struct History {
    std::optional<TensorAccess> write;
    std::vector<TensorAccess> reads;  // since then, the latest of each actor
  };

  std::vector<u32> cells_;
  std::vector<History> histories_;
  std::map<int, int> allocations_;  // their first columns, and their counts
  int last_count_ = columns;
  int group_ = 0;
  bool may_allocate_ = true;
};

}  // namespace kiln::sim
