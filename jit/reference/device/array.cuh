// A strided array of any format, as the reference's tasks read and write it.
#pragma once

#include "jit/reference/device/bounded.cuh"

namespace kiln::reference {

struct Array {
  static constexpr int max_rank = 8;

  u8* data;  // null: an optional operand or result that is absent
  Format format;
  int rank;
  i64 shape[max_rank];
  i64 stride[max_rank];  // in elements

  i64 count() const {
    i64 elements = 1;
    for (int axis = 0; axis < rank; ++axis) elements *= shape[axis];
    return elements;
  }

  // Of a dense array, in whole words, which set_nibble() needs.
  i64 dense_bytes() const { return (format.bytes_for(count()) + 3) / 4 * 4; }

  // The offset of the element with this row-major index among the first `axes` axes.
  i64 offset(i64 index, int axes) const {
    i64 result = 0;
    KILN_ROLLED
    for (int axis = axes - 1; axis > 0; --axis) {
      result += index % shape[axis] * stride[axis];
      index /= shape[axis];
    }
    return result + index * stride[0];
  }
  i64 offset(i64 index) const { return offset(index, rank); }

  u32 bits(i64 place) const {
    if (format.bits == 4) return data[place / 2] >> place % 2 * 4 & 0xf;
    if (format.bits == 16) return reinterpret_cast<const u16*>(data)[place];
    return format.bits == 32 ? reinterpret_cast<const u32*>(data)[place] : data[place];
  }

  void set_bits(i64 place, u32 element) const {
    if (format.bits == 4) set_nibble(data + place / 2, static_cast<int>(place % 2) * 4, element & 0xf);
    if (format.bits == 8) data[place] = static_cast<u8>(element);
    if (format.bits == 16) reinterpret_cast<u16*>(data)[place] = static_cast<u16>(element);
    if (format.bits == 32) reinterpret_cast<u32*>(data)[place] = element;
  }

  Bounded load(i64 place) const {
    if (format.kind == Format::bounded) return reinterpret_cast<const Bounded*>(data)[place];
    return {format.decode(bits(place)), 0};
  }

  // Only for an array of Bounded.
  void store(i64 place, Bounded element) const { reinterpret_cast<Bounded*>(data)[place] = element; }

  // By row-major index.
  Bounded operator[](i64 index) const { return load(offset(index)); }
};

}  // namespace kiln::reference
