// An array that may be empty, for members of shared memory that only some kernels have.
#pragma once

namespace kiln {

template <class T, int Count>
struct Several {
  T& operator[](int i) { return items[i]; }
  const T& operator[](int i) const { return items[i]; }
  T items[Count];
};

template <class T>
struct Several<T, 0> {};

}  // namespace kiln
