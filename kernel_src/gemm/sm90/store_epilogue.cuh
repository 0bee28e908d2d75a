// Takes a warp's accumulators through the epilogue to global memory, one subtile of 16 rows by
// Config::subtile_n columns at a time. Warps work alone here, except on blocks that are quantised down the
// columns.
//
// All SMs end their tiles at about the same time, and L2 takes their stores more slowly than they come. So a
// tile's last Config::deferred_stores subtiles wait in registers, rounded, and are stored under the next
// tile's main loop.
#pragma once

#include "gemm/sm90/fragment_quantizer.cuh"
#include "gemm/sm90/tma_stores.cuh"
#include "tile/epilogue.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

struct RowsInOrder {
  static int place_of(int warp) { return warp; }
};

// Rows::place_of numbers the warps by their rows, and by their staging in shared memory.
template <class Config, class Rows = RowsInOrder>
class StoreEpilogue {
 public:
  using Params = typename Config::Params;
  using Epilogue = typename Config::Epilogue;
  using Origin = Position<Config::batch_axes>;
  static constexpr int subtile_n = Config::subtile_n;
  static constexpr int columns = Config::B::span;
  static constexpr int slabs = Config::consumer_rows / 64;

  // `staging` is this warp's Config::warp_staging bytes. They start with Config::store_buffers buffers; with
  // none, results go straight from registers.
  StoreEpilogue(const Params& params, u8* staging)
      : params_(params),
        epilogue_(params),
        quantizer_(params, staging + Config::store_buffers * Config::buffer_bytes),
        stores_(staging) {}

  // `origin` is the first of the warp's 16 rows in the first slab. No store is deferred unless a tile
  // follows.
  void write(const float (&sum)[slabs][Config::tile_n / 2], const Origin& origin, bool has_next) {
    store_all_deferred();
#pragma unroll
    for (int slab = 0; slab < slabs; ++slab)
      write_slab(sum[slab], origin.moved(64 * slab, 0), slab, has_next);
    deferred_origin_ = origin;
    pending_ = has_next ? deferred_stores : 0;
  }

  // Stores the next deferred subtile, if there is one.
  void store_deferred() {
    if constexpr (deferred_stores > 0) {
      if (pending_ == 0) return;
      const unsigned index = slabs * slab_subtiles - pending_--;
      store_pairs(fresh_lane_index(), deferred_[0],
                  deferred_origin_.moved(index / slab_subtiles * 64, index % slab_subtiles * subtile_n));
      // Registers cannot be indexed, so the rest move up.
#pragma unroll
      for (int i = 0; i < (deferred_stores - 1) * pairs; ++i)
        deferred_[i / pairs][i % pairs] = deferred_[i / pairs + 1][i % pairs];
    }
  }

  void store_all_deferred() {
#pragma unroll 1
    while (deferred_stores > 0 && pending_ > 0) store_deferred();
  }

  void finish() const {
    epilogue_.template store_partials<4 * Config::consumers>();
    if constexpr (Config::store_buffers > 0) stores_.finish();
  }

 private:
  static constexpr int result_count = Epilogue::outputs + Epilogue::reductions + Epilogue::quantized;
  static constexpr int slab_subtiles = columns / subtile_n;
  static constexpr int deferred_stores = Config::deferred_stores;
  static constexpr int pairs = subtile_n / 4;  // of a thread, in a subtile

  void write_slab(const float (&sum)[Config::tile_n / 2], const Origin& origin, int slab, bool has_next) {
#pragma unroll
    for (int first = 0; first < columns; first += subtile_n) {
      const Origin corner = origin.moved(0, first);
      float results[result_count][subtile_n / 2];
#pragma unroll
      for (int i = 0; i < subtile_n / 2; i += 2) {
        Strip<2> accumulators[Epilogue::gemms];
#pragma unroll
        for (int dual = 0; dual < Epilogue::gemms; ++dual) {
          const int index = (dual * columns + first) / 2 + i;
          accumulators[dual] = {sum[index], sum[index + 1]};
        }
        typename ThreadEpilogue<Config>::template Results<2> strips;
        epilogue_.template compute<2>(element(corner, i), accumulators, strips);
#pragma unroll
        for (int output = 0; output < result_count; ++output) {
          results[output][i] = strips[output][0];
          results[output][i + 1] = strips[output][1];
        }
      }
      const int place = (slab - slabs) * slab_subtiles + first / subtile_n + deferred_stores;
      if (place < 0) {
        Epilogue::each_output(params_, corner, [&](int output, const auto&... destination) {
          store<false>(results[output], corner, destination...);
        });
      } else if constexpr (deferred_stores > 0) {
        round_pairs(results[0], deferred_[place]);
        if (!has_next) store_pairs(lane_index(), deferred_[place], corner);
      }
      Epilogue::each_quantized(params_, corner, [&]<class Quantized>(Quantized) {
        float scaled[subtile_n / 2];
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

  void round_pairs(const float* values, u32 (&rounded)[pairs]) const {
    Epilogue::each_output(
        params_, Origin{}, [&]<class Element, int Vector>(int, View<Element, Vector>, const TensorMap&) {
          static_assert(sizeof(Element) == 2 && Epilogue::outputs == 1 && Epilogue::quantized == 0);
#pragma unroll
          for (int i = 0; i < pairs; ++i) rounded[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
        });
  }

  void store_pairs(int lane, const u32 (&rounded)[pairs], const Origin& corner) {
    Epilogue::each_output(
        params_, corner,
        [&]<class Element, int Vector>(int, View<Element, Vector> view, const TensorMap& map) {
          auto& tile = stores_.template next_buffer<SharedTile<Element, 16, subtile_n, 2 * subtile_n>>();
          tile.write_pairs(lane, rounded);
          stores_.send(tile, corner, corner.row, corner.column, view, map);
        });
  }

  static Origin element(const Origin& corner, int index) {
    return corner.moved(fragment_row(lane_index(), index), fragment_column(lane_index(), index));
  }

  template <bool Transposed, class Element, int Vector>
  void store(const float* values, const Origin& corner, const View<Element, Vector>& view) const {
#pragma unroll
    for (int i = 0; i < subtile_n / 2; i += 2) {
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
    constexpr int width = lesser<int>(subtile_n, 128 / sizeof(Element));
    using Tile = Choose<Transposed, SharedTile<Element, width, 16, 16>,
                        SharedTile<Element, 16, width, width * sizeof(Element)>>;

#pragma unroll
    for (int first = 0; first < subtile_n; first += width) {
      Tile& tile = stores_.template next_buffer<Tile>();
      if constexpr (Transposed) {
        tile.write_transposed_fragment(lane_index(), values + first / 2);
        stores_.send(tile, corner, corner.column + first, corner.row, view, map);
      } else {
        tile.write_fragment(lane_index(), values + first / 2);
        stores_.send(tile, corner, corner.row, corner.column + first, view, map);
      }
    }
  }

  const Params& params_;
  ThreadEpilogue<Config> epilogue_;
  FragmentQuantizer<Config, Rows> quantizer_;
  TmaStores<Config> stores_;

  u32 deferred_[greater(deferred_stores, 1)][pairs];
  Origin deferred_origin_;
  int pending_ = 0;
};

}  // namespace kiln
