// Matrix multiplication with error bounds: a block multiplies two 64-wide panels through shared memory.
#pragma once

#include "jit/reference/device/array.cuh"

namespace kiln::reference {

constexpr int tile_size = 64;
constexpr int tile_k = 8;

constexpr i64 tiles_over(i64 extent) { return (extent + tile_size - 1) / tile_size; }

// An element of an operand. Bounds need few digits, and in f32 they leave the float64 units to the values.
struct alignas(16) Term {
  double value;
  float magnitude;
  float error;
};

// `of_terms` is Accumulation's, which one of the two operands carries. An infinity or a NaN decides the
// product exactly, so it adds no error.
inline Term term_of(Bounded x, double of_terms = 0) {
  const double magnitude = (isfinite(x.value) ? fabs(x.value) : 0) + x.error;
  return {x.value, static_cast<float>(magnitude), static_cast<float>(x.error + of_terms * magnitude)};
}

// An element of the result, and what the errors of each operand add to it.
struct Sum {
  double value;
  float from_left;
  float from_right;

  // Where the errors have added up linearly. `of_result` is Accumulation's.
  Bounded bounded(double of_result) const { return in_f32(value, from_left + from_right, of_result); }
};

// One thread's share of a tile.
struct Sums {
  static constexpr int side = 4;
  static constexpr int spread = tile_size / side;
  static_assert(spread * spread == block_threads);

  static constexpr int row(int thread, int i) { return thread / spread + i * spread; }
  static constexpr int column(int thread, int j) { return thread % spread + j * spread; }

  // Calls visit(row, column, sum).
  template <class Visit>
  void each(int thread, Visit visit) {
    KILN_UNROLLED
    for (int i = 0; i < side * side; ++i) visit(row(thread, i / side), column(thread, i % side), at[i]);
  }

  Sum at[side * side];
};

// The extra column spreads the loading threads over the banks.
struct Panels {
  Term left[tile_k][tile_size + 1];
  Term right[tile_k][tile_size + 1];
};

// How the left operand's errors add up in Sum::from_left.
enum class LeftErrors { linear, squared };

// Adds left(row, k) * right(column, k), for k from 0 to terms - 1, to `sums`.
template <LeftErrors Errors, class Left, class Right>
void multiply_panels(Panels& panels, PerThread<Sums>& sums, int terms, Left left, Right right) {
  for (int first = 0; first < terms; first += tile_k) {
    const int steps = static_cast<int>(smaller(tile_k, terms - first));
    each_thread([&](int thread) {
      const int step = thread % tile_k;
      if (step >= steps) return;
      KILN_ROLLED
      for (int lane = thread / tile_k; lane < tile_size; lane += block_threads / tile_k) {
        panels.left[step][lane] = left(lane, first + step);
        panels.right[step][lane] = right(lane, first + step);
      }
    });
    each_thread([&](int thread) {
      KILN_ROLLED
      for (int step = 0; step < steps; ++step) {
        sums[thread].each(thread, [&](int row, int column, Sum& sum) {
          const Term a = panels.left[step][row];
          const Term b = panels.right[step][column];
          sum.value += a.value * b.value;
          sum.from_right += a.magnitude * b.error;
          sum.from_left += Errors == LeftErrors::linear ? a.error * b.magnitude
                                                        : (a.error * a.error) * (b.magnitude * b.magnitude);
        });
      }
    });
  }
}

// One tile of the result for each block.
struct Matmul {
  static constexpr const char* name = "Matmul";
  using Shared = Panels;

  Accumulation accumulation;
  Array a, b;    // broadcast to the result's leading axes
  Array result;  // dense

  i64 rows() const { return result.shape[result.rank - 2]; }
  i64 columns() const { return result.shape[result.rank - 1]; }

  i64 blocks() const {
    if (result.count() == 0) return 0;
    return result.count() / (rows() * columns()) * tiles_over(rows()) * tiles_over(columns());
  }

  void operator()(i64 block, Shared& panels) const {
    const int axes = result.rank - 2;
    const i64 m = rows(), n = columns();
    const i64 first_column = block % tiles_over(n) * tile_size;
    const i64 first_row = block / tiles_over(n) % tiles_over(m) * tile_size;
    const i64 batch = block / tiles_over(n) / tiles_over(m);
    const i64 a_start = a.offset(batch, axes) + first_row * a.stride[axes];
    const i64 b_start = b.offset(batch, axes) + first_column * b.stride[axes + 1];

    const auto left = [&](int row, int k) {
      if (first_row + row >= m) return Term{};
      return term_of(a.load(a_start + row * a.stride[axes] + k * a.stride[axes + 1]));
    };
    const auto right = [&](int column, int k) {
      if (first_column + column >= n) return Term{};
      return term_of(b.load(b_start + k * b.stride[axes] + column * b.stride[axes + 1]),
                     accumulation.of_terms);
    };
    PerThread<Sums> sums;
    multiply_panels<LeftErrors::linear>(panels, sums, static_cast<int>(b.shape[axes]), left, right);

    each_thread([&](int thread) {
      sums[thread].each(thread, [&](int row, int column, const Sum& sum) {
        if (first_row + row >= m || first_column + column >= n) return;
        result.store((batch * m + first_row + row) * n + first_column + column,
                     sum.bounded(accumulation.of_result));
      });
    });
  }
};

}  // namespace kiln::reference
