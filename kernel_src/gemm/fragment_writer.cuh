// Takes a warp's accumulators through the epilogue to global memory, a chunk of columns at a time. Warps work
// alone here, so none waits for another.
#pragma once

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

  // `staging` is this warp's Config::buffers buffers. With none, results go straight from registers.
  FragmentWriter(const Params& params, u8* staging) : params_(params), finisher_(params), staging_(staging) {}

  // `origin` is the first of the warp's 16 rows.
  void write(const float (&sum)[Config::tile_n / 2], const Origin& origin) {
#pragma unroll
    for (int first = 0; first < columns; first += chunk) {
      const Origin corner = origin.moved(0, first);
      float results[greater(Epilogue::outputs, 1)][chunk / 2];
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
        for (int output = 0; output < Epilogue::outputs; ++output) {
          results[output][i] = pairs[output][0];
          results[output][i + 1] = pairs[output][1];
        }
      }
      Epilogue::each_output(params_, corner, [&](int output, const auto&... destination) {
        store(results[output], corner, destination...);
      });
    }
  }

  void finish() const {
    finisher_.template leave_totals<4 * Config::groups>();
    // Shared memory must outlive the stores that read it.
    if (Config::buffers > 0 && lane_index() == 0) wait_for_stores<0>();
  }

 private:
  static Origin element(const Origin& corner, int index) {
    return corner.moved(fragment_row(lane_index(), index), fragment_column(lane_index(), index));
  }

  template <class Element, int Vector>
  void store(const float (&values)[chunk / 2], const Origin& corner,
             const View<Element, Vector>& view) const {
#pragma unroll
    for (int i = 0; i < chunk / 2; i += 2) {
      const Origin at = element(corner, i);
      view.store(at.row, at.column, Strip<2>{values[i], values[i + 1]});
    }
  }

  template <class Element, int Vector>
  void store(const float (&values)[chunk / 2], const Origin& corner, const View<Element, Vector>& view,
             const TensorMap& map) {
    using Tile = SharedTile<Element, 16, chunk, chunk * sizeof(Element)>;
    static_assert(sizeof(Tile) <= Config::buffer_bytes);
    Tile& tile = *reinterpret_cast<Tile*>(staging_ + buffer_ * Config::buffer_bytes);
    buffer_ = (buffer_ + 1) % Config::buffers;

    if (lane_index() == 0) wait_for_stores<Config::buffers - 1>();
    __syncwarp();
    tile.write_fragment(0, lane_index(), values);
    fence_async_shared();
    __syncwarp();
    // TMA clips a row only to 16 bytes, so it would write past a ragged end.
    const bool is_ragged = Config::ragged_rows && view.columns * sizeof(Element) % 16 != 0 &&
                           corner.column + chunk > view.columns;
    if (is_ragged) {
#pragma unroll 1
      for (int i = lane_index(); i < 16 * chunk; i += 32) {
        view.store(corner.row + i / chunk, corner.column + i % chunk,
                   Strip<1>{widen(tile.element(i / chunk, i % chunk))});
      }
    }
    if (lane_index() == 0) {
      if (!is_ragged) store_box(map, box_at(corner, corner.row, corner.column), tile.box_address(0));
      commit_stores();
    }
  }

  const Params& params_;
  Finisher<Config> finisher_;
  u8* staging_;
  unsigned buffer_ = 0;
};

}  // namespace kiln
