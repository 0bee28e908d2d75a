// Takes a warp's accumulators through the epilogue to global memory, a chunk of columns at a time. Warps work
// alone here, except on blocks that are quantised down the columns.
#pragma once

#include "gemm/fragment_quantizer.cuh"
#include "ptx/thread.cuh"
#include "tile/box.cuh"
#include "tile/epilogue.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

template <class Config>
class FragmentWriter {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using Origin = Position<Config::batch_axes>;
  static constexpr int chunk = Config::chunk_columns;
  static constexpr int columns = Config::B::span;

  // `staging` is this warp's Config::warp_staging bytes. They start with Config::buffers buffers; with none,
  // results go straight from registers.
  FragmentWriter(const Params& params, u8* staging)
      : params_(params),
        finisher_(params),
        quantizer_(params, staging + Config::buffers * Config::buffer_bytes),
        staging_(staging) {}

  // `origin` is the first of the warp's 16 rows.
  void write(const float (&sum)[Config::tile_n / 2], const Origin& origin) {
#pragma unroll
    for (int first = 0; first < columns; first += chunk) {
      const Origin corner = origin.moved(0, first);
      float results[result_count][chunk / 2];
#pragma unroll
      for (int i = 0; i < chunk / 2; i += 2) {
        Strip<2> products[Epilogue::products];
#pragma unroll
        for (int twin = 0; twin < Epilogue::products; ++twin) {
          const int index = (twin * columns + first) / 2 + i;
          products[twin] = {sum[index], sum[index + 1]};
        }
        typename Finisher<Config>::template Results<2> pairs;
        finisher_.template compute<2>(element(corner, i), products, pairs);
#pragma unroll
        for (int output = 0; output < result_count; ++output) {
          results[output][i] = pairs[output][0];
          results[output][i + 1] = pairs[output][1];
        }
      }
      Epilogue::each_output(params_, corner, [&](int output, const auto&... destination) {
        store<false>(results[output], corner, destination...);
      });
      Epilogue::each_quantized(params_, corner, [&]<class Quantized>(Quantized) {
        float scaled[chunk / 2];
        quantizer_.template scale<Quantized>(results[Quantized::result], corner, first, scaled);
        Quantized::visit_data(params_, corner, [&](const auto&... destination) {
          store<Quantized::transposed>(scaled, corner, destination...);
        });
      });
    }
    // The fence before each TMA store would wait for these to land, so they come last.
    Epilogue::each_quantized(params_, origin, [&]<class Quantized>(Quantized) {
      quantizer_.template store_scales<Quantized>(origin);
    });
  }

  void finish() const {
    finisher_.template leave_totals<4 * Config::groups>();
    // Shared memory must outlive the stores that read it.
    if (Config::buffers > 0 && lane_index() == 0) wait_for_stores<0>();
  }

 private:
  static constexpr int result_count = Epilogue::outputs + Epilogue::totals + Epilogue::quantized;

  static Origin element(const Origin& corner, int index) {
    return corner.moved(fragment_row(lane_index(), index), fragment_column(lane_index(), index));
  }

  template <bool Transposed, class Element, int Vector>
  void store(const float* values, const Origin& corner, const View<Element, Vector>& view) const {
#pragma unroll
    for (int i = 0; i < chunk / 2; i += 2) {
      const Origin at = element(corner, i);
      if constexpr (Transposed) {
        view.store(at.column, at.row, Strip<1>{values[i]});
        view.store(at.column + 1, at.row, Strip<1>{values[i + 1]});
      } else {
        view.store(at.row, at.column, Strip<2>{values[i], values[i + 1]});
      }
    }
  }

  template <bool Transposed, class Element, int Vector>
  void store(const float* values, const Origin& corner, const View<Element, Vector>& view,
             const TensorMap& map) {
    constexpr int width = lesser<int>(chunk, 128 / sizeof(Element));
    using Tile = Choose<Transposed, SharedTile<Element, width, 16, 16>,
                        SharedTile<Element, 16, width, width * sizeof(Element)>>;
    static_assert(sizeof(Tile) <= Config::buffer_bytes);
#pragma unroll
    for (int first = 0; first < chunk; first += width) {
      Tile& tile = *reinterpret_cast<Tile*>(staging_ + buffer_ * Config::buffer_bytes);
      buffer_ = (buffer_ + 1) % Config::buffers;

      if (lane_index() == 0) wait_for_stores<Config::buffers - 1>();
      __syncwarp();
      if constexpr (Transposed) {
        tile.write_transposed_fragment(lane_index(), values + first / 2);
        send(tile, corner, corner.column + first, corner.row, view, map);
      } else {
        tile.write_fragment(0, lane_index(), values + first / 2);
        send(tile, corner, corner.row, corner.column + first, view, map);
      }
    }
  }

  template <class Tile, class Element, int Vector>
  static void send(const Tile& tile, const Origin& matrix, int row, int column,
                   const View<Element, Vector>& view, const TensorMap& map) {
    fence_async_shared();
    __syncwarp();
    // TMA clips a row only to 16 bytes, so it would write past a ragged end. Nor does it know where a group
    // ends.
    constexpr int count = lesser<int>(Vector, 16 / sizeof(Element));
    const bool is_ragged = count * sizeof(Element) < 16 && view.columns * sizeof(Element) % 16 != 0 &&
                           column + Tile::box_columns > view.columns;
    const bool is_clipped =
        is_ragged || (Config::group_form == GroupForm::packed_rows && row + Tile::rows > view.rows);
    if (is_clipped) {
      using Piece = typename View<Element, Vector>::template Piece<count>;
      const int end = lesser(Tile::rows, view.rows - row) * Tile::box_columns;
#pragma unroll 1
      for (int i = fresh_lane_index() * count; i < end; i += 32 * count) {
        const int down = i / Tile::box_columns, along = i % Tile::box_columns;
        if (column + along < view.columns)
          *view.template at<count>(row + down, column + along) = tile.template element<Piece>(down, along);
      }
    }
    if (lane_index() == 0) {
      if (!is_clipped)
        store_box(map, box_at < Config::group_form == GroupForm::packed_rows ? 0 : -1 > (matrix, row, column),
                  tile.box_address(0));
      commit_stores();
    }
  }

  const Params& params_;
  Finisher<Config> finisher_;
  FragmentQuantizer<Config> quantizer_;
  u8* staging_;
  unsigned buffer_ = 0;
};

}  // namespace kiln
