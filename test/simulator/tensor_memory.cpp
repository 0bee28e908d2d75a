// Allocates tensor memory, and compares each access to it with those before.
#include "test/simulator/tensor_memory.h"

#include <algorithm>
#include <bit>

namespace kiln::sim {
namespace {

// A thread's operations run in order in these two cases. PTX ISA 9.4 promises more (a write after an MMA's
// read of A; a warp's loads and stores), but earlier versions do not.
bool is_pipelined(const TensorAccess& earlier, const TensorAccess& later) {
  if (earlier.epoch.actor != later.epoch.actor) return false;
  if (earlier.kind == TensorAccess::copy) return later.kind == TensorAccess::operand;
  return earlier.kind == TensorAccess::accumulator && later.kind == TensorAccess::accumulator &&
         earlier.chain == later.chain;
}

}  // namespace

int TensorMemory::allocate(u64 count) {
  if (!std::has_single_bit(count) || count < 32 || count > static_cast<u64>(last_count_))
    fault("it allocates {} columns, which is no power of two from 32 to {}", count, last_count_);
  if (!may_allocate_) fault("it allocates after tcgen05.relinquish_alloc_permit");
  last_count_ = static_cast<int>(count);
  cells_.resize(std::size_t{lanes} * columns, 0x01010101U * poison_byte);
  histories_.resize(std::size_t{lanes} / band_lanes * columns);
  // From the top, so that a kernel cannot take column 0 for granted.
  const int first = (allocations_.empty() ? columns : allocations_.begin()->first) - last_count_;
  if (first < 0) fault("it would wait forever for {} columns of tensor memory", count);
  allocations_[first] = last_count_;
  return first;
}

void TensorMemory::free(u32 address, u64 count) {
  const auto found = allocations_.find(static_cast<int>(address));
  if (found == allocations_.end() || static_cast<u64>(found->second) != count)
    fault("no allocation of {} columns starts at {:#x} of tensor memory", count, address);
  allocations_.erase(found);
}

void TensorMemory::use_group(int blocks) {
  if (std::exchange(group_, blocks) == 3 - blocks)
    fault("the kernel uses both .cta_group::1 and .cta_group::2");
}

std::optional<TensorAccess> TensorMemory::record(Cell first, Cell extents, const TensorAccess& access,
                                                 const Clock& clock) {
  const int end = first.column + extents.column;
  const bool is_allocated = std::any_of(allocations_.begin(), allocations_.end(), [&](const auto& run) {
    return run.first <= first.column && end <= run.first + run.second;
  });
  if (!is_allocated || first.row % band_lanes != 0 || first.row + extents.row > lanes) {
    fault("{} lanes by {} columns at ({}, {}) are outside the tensor memory that is allocated", extents.row,
          extents.column, first.row, first.column);
  }
  for (int band = first.row / band_lanes; band < (first.row + extents.row) / band_lanes; ++band) {
    for (int column = first.column; column < end; ++column) {
      auto& [write, reads] = histories_[band * columns + column];
      if (write && !clock.has_seen(write->epoch) && !is_pipelined(*write, access)) return write;
      if (!access.writes()) {
        std::erase_if(reads,
                      [&](const TensorAccess& read) { return read.epoch.actor == access.epoch.actor; });
        reads.push_back(access);
        continue;
      }
      for (const TensorAccess& read : reads) {
        if (!clock.has_seen(read.epoch)) return read;
      }
      reads.clear();
      write = access;
    }
  }
  return std::nullopt;
}

std::optional<TensorAccess> TensorMemory::find_pending(int first, int count, const Clock& clock) const {
  for (std::size_t band = 0; band < histories_.size() / columns; ++band) {
    for (int column = first; column < first + count; ++column) {
      const auto& [write, reads] = histories_[band * columns + column];
      if (write && !clock.has_seen(write->epoch)) return write;
      for (const TensorAccess& read : reads) {
        if (!clock.has_seen(read.epoch)) return read;
      }
    }
  }
  return std::nullopt;
}

}  // namespace kiln::sim
