// Reads the operands of mma.sync, wgmma and tcgen05.mma as floats.
#pragma once

#include <cmath>

#include "test/simulator/layouts.h"
#include "test/simulator/warp.h"

namespace kiln::sim {

// An instruction's K spans 32 bytes.
inline constexpr int most_k = 64, most_n = 256;

inline void require_whole_warp(Mask lanes) {
  if (lanes != all_lanes) fault("only the lanes {:#010x} execute an instruction of the whole warp", lanes);
}

// The elements of one type that an operand is packed from.
class Elements {
 public:
  explicit Elements(const Type& type)
      : bits_(type.bits), values_(type.bits <= 16 ? type.values() : nullptr) {}

  int per_word() const { return 32 / bits_; }
  int bytes() const { return bits_ / 8; }
  // Tensor cores ignore the low 13 bits of a tf32.
  float at(u32 word, int index) const {
    return values_ != nullptr ? values_[word >> index * bits_ & ((1U << bits_) - 1)]
                              : std::bit_cast<float>(word >> 13 << 13);
  }

 private:
  int bits_;
  const float* values_;
};

// One byte of a word of block scales. The ISA leaves a ue4m3 with its top bit set undefined.
inline float block_scale(u32 word, int byte, bool is_ue8m0) {
  static const float* const e4m3 = type_named("e4m3").values();
  const int bits = static_cast<u8>(word >> 8 * byte);
  if (is_ue8m0) return bits == 0xff ? NAN : std::ldexp(1.0F, bits - 127);
  return bits >= 0x80 ? NAN : e4m3[bits];
}

// Calls set(row, k, value) for the 32 bytes of K of `rows` rows from `first`. fetch(address) gives 16 bytes
// of shared memory.
template <class Fetch, class Set>
void read_shared_operand(u64 descriptor, int first, int rows, const Elements& elements, bool is_mn_major,
                         Fetch fetch, Set set) {
  if ((descriptor >> 49 & 15) != 0) fault("the simulator does not know a matrix descriptor's base offset");
  const MatrixDescriptor matrix(descriptor);
  const int per_word = elements.per_word(), per_chunk = 4 * per_word;
  const auto each_in_chunk = [&](u32 address, auto visit) {
    u32 words[4];
    std::memcpy(words, fetch(address), sizeof words);
    for (int word = 0, i = 0; word < 4; ++word) {
      for (int part = 0; part < per_word; ++part) visit(i++, elements.at(words[word], part));
    }
  };
  for (int row = 0; row < rows; row += is_mn_major ? per_chunk : 1) {
    if (is_mn_major) {
      for (int k = 0; k < 2 * per_chunk; ++k)
        each_in_chunk(matrix.mn_major((first + row) * elements.bytes(), k),
                      [&](int i, float x) { set(row + i, k, x); });
    } else {
      for (int half = 0; half < 2; ++half)
        each_in_chunk(matrix.k_major(first + row, half * MatrixDescriptor::chunk_bytes),
                      [&](int i, float x) { set(row, half * per_chunk + i, x); });
    }
  }
}

}  // namespace kiln::sim
