// Makes, reshapes, fills and reads the reference's arrays, and binds them to a graph.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "jit/graph/graph_def.h"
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
// `count` places along an axis, `step` apart. The first must start on a byte, which only e2m1 may not.
Array slice(Array array, int axis, i64 first, i64 count, i64 step = 1);
// Axis i of the result is axis order[i] of the array.
Array permute(const Array& array, List<int> order);

// Rounds the numbers into the array, in row-major order. One number fills it.
void write(Processor& processor, const Array& array, std::span<const double> numbers);
// The elements in row-major order.
std::vector<Bounded> read(Processor& processor, const Array& array);
std::vector<double> read_values(Processor& processor, const Array& array);

// A graph at concrete sizes, with its inputs in a processor's memory.
// It refers to all its parts, and owns none.
struct Instance {
  Processor& processor;
  const GraphDef& graph;
  std::span<const std::int64_t> symbols;  // the value of each
  std::span<const Tensor> inputs = {};    // dense, in binding order

  Extents extents(std::span<const Expr> sizes) const {
    Extents result;
    for (const Expr& size : sizes) result.push_back(size.evaluate(symbols));
    return result;
  }
  Extents shape(ValueId value) const { return extents(graph.values[value].shape); }

  // For a value that is an input.
  const Tensor& input(ValueId value) const { return inputs[graph.values[value].input]; }
};

}  // namespace kiln::reference
