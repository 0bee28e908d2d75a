// Makes, reshapes, fills and reads the reference's arrays.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/reference/device/array.cuh"
#include "jit/reference/processor.h"
#include "kiln/dtype.h"
#include "kiln/list.h"

namespace kiln::reference {

using Extents = std::vector<std::int64_t>;

inline constexpr Format bounded_format{Format::bounded, 8 * sizeof(Bounded)};

Format format_of(DType dtype);

// An array that keeps its memory alive.
struct Tensor : Array {
  Memory memory;
};

Extents extents_of(const Array& array);

// A row-major array that has no memory yet.
Array dense_layout(const Format& format, List<std::int64_t> shape);
Tensor allocate(Processor& processor, const Format& format, List<std::int64_t> shape);

// As NumPy does.
Array broadcast(const Array& array, List<std::int64_t> shape);
// Gives a packed array the batch axis that it lacks. Its stride is 0.
Array with_batch(const Array& array, int rank);
// Axis i of the result is axis order[i] of the array.
Array permute(const Array& array, List<int> order);

// Rounds the numbers into the array, in row-major order. One number fills it.
void write(Processor& processor, const Array& array, std::span<const double> numbers);
// The elements in row-major order.
std::vector<Bounded> read(Processor& processor, const Array& array);
std::vector<double> read_values(Processor& processor, const Array& array);

}  // namespace kiln::reference
