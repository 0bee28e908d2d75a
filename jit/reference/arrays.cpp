// The formats of the dtypes, and views of arrays.
#include "jit/reference/arrays.h"

#include "jit/reference/device/contents.cuh"
#include "kiln/graph.h"

namespace kiln::reference {

static_assert(Array::max_rank == max_rank);

Format format_of(DType dtype) {
  switch (dtype) {
    case DType::f32: return {Format::floating, 32, 23, 127, f32_largest, false};
    case DType::f16: return {Format::floating, 16, 10, 15, 65504, false};
    case DType::bf16: return {Format::floating, 16, 7, 127, 0x1.fep127, false};
    case DType::e4m3: return {Format::floating, 8, 3, 7, 448, true};
    case DType::e5m2: return {Format::floating, 8, 2, 15, 57344, true};
    case DType::e2m1: return {Format::floating, 4, 1, 1, 6, true};
    case DType::e8m0: return {Format::exponent, 8, 0, 127, 0x1p127, false};
    case DType::boolean: return {Format::integer, 8};
    case DType::i32: break;
  }
  return {Format::integer, 32};
}

Extents extents_of(const Array& array) { return {array.shape, array.shape + array.rank}; }

Array dense_layout(const Format& format, List<std::int64_t> shape) {
  Array array{nullptr, format, static_cast<int>(shape.size())};
  i64 stride = 1;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    array.shape[axis] = shape[axis];
    array.stride[axis] = stride;
    stride *= shape[axis];
  }
  return array;
}

Tensor allocate(Processor& processor, const Format& format, List<std::int64_t> shape) {
  Array array = dense_layout(format, shape);
  const Memory memory = processor.allocate(array.dense_bytes());
  array.data = memory.get();
  return {array, memory};
}

Array broadcast(const Array& array, List<std::int64_t> shape) {
  Array result{array.data, array.format, static_cast<int>(shape.size())};
  for (int axis = 0; axis < result.rank; ++axis) {
    const int own = axis - (result.rank - array.rank);
    result.shape[axis] = shape[axis];
    result.stride[axis] = own >= 0 && array.shape[own] != 1 ? array.stride[own] : 0;
  }
  return result;
}

Array with_batch(const Array& array, int rank) {
  Extents shape = extents_of(array);
  shape.insert(shape.begin(), rank - array.rank, 1);
  return broadcast(array, shape);
}

Array slice(Array array, int axis, i64 first, i64 count, i64 step) {
  array.data += array.format.bytes_for(first * array.stride[axis]);
  array.shape[axis] = count;
  array.stride[axis] *= step;
  return array;
}

Array permute(const Array& array, List<int> order) {
  Array result = array;
  for (int axis = 0; axis < array.rank; ++axis) {
    result.shape[axis] = array.shape[order[axis]];
    result.stride[axis] = array.stride[order[axis]];
  }
  return result;
}

void write(Processor& processor, const Array& array, std::span<const double> numbers) {
  std::vector<Bounded> exact;
  exact.reserve(numbers.size());
  for (const double number : numbers) exact.push_back({number, 0});
  const Memory memory = processor.copy_of<Bounded>(exact);
  Array source = dense_layout(bounded_format, numbers.size() == 1 ? Extents{} : extents_of(array));
  source.data = memory.get();
  processor.run(Copy{broadcast(source, extents_of(array)), array}, array.count());
}

std::vector<Bounded> read(Processor& processor, const Array& array) {
  std::vector<Bounded> elements(array.count());
  if (elements.empty()) return elements;
  const Tensor dense = allocate(processor, bounded_format, extents_of(array));
  processor.run(Copy{array, dense}, array.count());
  processor.download(elements.data(), dense.data, elements.size() * sizeof(Bounded));
  return elements;
}

std::vector<double> read_values(Processor& processor, const Array& array) {
  std::vector<double> values;
  for (const Bounded& element : read(processor, array)) values.push_back(element.value);
  return values;
}

}  // namespace kiln::reference
