// Keeps the list of allocations that every access is checked against.
#include "test/simulator/global_memory.h"

#include <cstring>
#include <map>
#include <mutex>
#include <new>

namespace kiln::sim {
namespace {

constexpr u64 memory_bytes = u64{8} << 30;
constexpr std::align_val_t allocation_align{256};
// After each allocation, so that an access just past its end does not land in the next.
constexpr u64 gap_bytes = 4096;

struct Heap {
  std::mutex mutex;
  std::map<u64, u64> sizes;  // by address
  u64 used = 0;
};

// Never destroyed: static destructors may still free memory.
Heap& heap() {
  static Heap& only = *new Heap;
  return only;
}

}  // namespace

Allocation::Allocation(u64 bytes) {
  {
    const std::lock_guard lock(heap().mutex);
    if (bytes > memory_bytes - heap().used) throw std::bad_alloc();
    data_ = static_cast<u8*>(::operator new(bytes + gap_bytes, allocation_align));
    heap().sizes[reinterpret_cast<u64>(data_)] = bytes;
    heap().used += bytes;
  }
  std::memset(data_, poison_byte, bytes);
}

Allocation::~Allocation() {
  const std::lock_guard lock(heap().mutex);
  heap().used -= heap().sizes.extract(reinterpret_cast<u64>(data_)).mapped();
  ::operator delete(data_, allocation_align);
}

void adopt_host_memory(u64 address, u64 bytes) {
  const std::lock_guard lock(heap().mutex);
  std::map<u64, u64>& sizes = heap().sizes;
  auto first = sizes.lower_bound(address);
  if (first != sizes.begin() && std::prev(first)->first + std::prev(first)->second > address) --first;
  sizes.erase(first, sizes.lower_bound(address + bytes));
  sizes[address] = bytes;
}

Range allocation_around(u64 address, u64 bytes) {
  const std::lock_guard lock(heap().mutex);
  const auto after = heap().sizes.upper_bound(address);
  if (after == heap().sizes.begin()) fault("{} bytes at {:#x} are outside every allocation", bytes, address);
  const auto [begin, size] = *std::prev(after);
  const Range range{begin, begin + size};
  if (range.contains(address, bytes)) return range;
  fault("{} bytes at {:#x} are outside every allocation: they start {} bytes into one of {}", bytes, address,
        address - begin, size);
}

}  // namespace kiln::sim
