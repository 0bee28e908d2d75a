// Memory at an exact alignment, between guard bytes.
#pragma once

#include <cstdint>

#include "jit/reference/processor.h"
#include "reference/contents.cuh"

namespace kiln::harness {

// The first address from `place` on that is a multiple of `align`, and not of twice that.
inline reference::u8* exactly_aligned(reference::u8* place, std::int64_t align) {
  const auto address = reinterpret_cast<std::int64_t>(place);
  return place + ((align - address) & (2 * align - 1));
}

class Guarded {
 public:
  static constexpr std::int64_t guard_bytes = 4096;

  Guarded(reference::Processor& processor, std::int64_t bytes, std::int64_t align)
      : words_((bytes + 2 * align + 2 * guard_bytes) / static_cast<std::int64_t>(sizeof(reference::u64)) + 1),
        memory_(processor.allocate(words_ * sizeof(reference::u64))),
        data_(exactly_aligned(memory_.get() + guard_bytes, align)) {}

  reference::u8* data() const { return data_; }

  // The guards, and all between them.
  void poison(reference::Processor& processor) const {
    processor.fill(memory_.get(), reference::poison_byte, words_ * sizeof(reference::u64));
  }

  // Looks for a byte that is not poison.
  void find_write(reference::Processor& processor, reference::Finding* finding) const {
    processor.run(reference::FindWrite{reinterpret_cast<const reference::u64*>(memory_.get()), finding},
                  words_);
  }
  // Where that byte lies, from data().
  std::int64_t distance(const reference::Finding& finding) const {
    return static_cast<std::int64_t>(finding.first_fault) - (data_ - memory_.get());
  }

 private:
  std::int64_t words_;
  reference::Memory memory_;
  reference::u8* data_;
};

}  // namespace kiln::harness
