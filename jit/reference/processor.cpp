// The CPU's memory.
#include "jit/reference/processor.h"

#include <new>

namespace kiln::reference {

Memory CpuProcessor::allocate(std::size_t bytes) {
  static constexpr std::align_val_t alignment{256};
  Memory memory(static_cast<u8*>(::operator new(bytes, alignment)),
                [](u8* place) { ::operator delete(place, alignment); });
  // New memory is junk, as on a GPU, and junk that passes for a number so that a comparison notices it.
  std::memset(memory.get(), 0x11, bytes);
  return memory;
}

}  // namespace kiln::reference
