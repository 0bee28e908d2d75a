// The simulated GPU's memory. A device address is a host address, so that the reference can run on the host.
#pragma once

#include <optional>
#include <string>

#include "test/simulator/types.h"

namespace kiln::sim {

struct Range {
  u64 begin = 0, end = 0;

  bool contains(u64 address, u64 bytes) const {
    return address >= begin && address <= end && bytes <= end - address;
  }
  bool overlaps(u64 address, u64 bytes) const { return address < end && begin < address + bytes; }
};

// Aligned to 256 bytes, and filled with poison. Throws std::bad_alloc beyond 8 GiB in all.
class Allocation {
 public:
  explicit Allocation(u64 bytes);
  Allocation(const Allocation&) = delete;
  ~Allocation();

  u8* data() const { return data_; }

 private:
  u8* data_;
};

// Lets kernels use memory that is the host's to free. Earlier such ranges that it overlaps are forgotten.
void adopt_host_memory(u64 address, u64 bytes);

// The allocation that holds all of these bytes. Otherwise it faults, and says where the nearest one lies.
Range allocation_around(u64 address, u64 bytes);

}  // namespace kiln::sim
