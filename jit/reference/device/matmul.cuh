// The matrix product, one tile of the result for each block.
#pragma once

#include "jit/reference/device/array.cuh"
#include "jit/reference/device/tile.cuh"

namespace kiln::reference {

struct Product {
  static constexpr const char* name = "Product";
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
