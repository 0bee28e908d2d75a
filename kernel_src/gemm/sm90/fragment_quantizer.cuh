// Scales a subtile of a warp's accumulators, 16 rows by subtile_n columns, block by block, and stores the
// scales.
//
// Lanes that share several blocks divide them as they reduce their maxima, so that each scale is worked out
// and stored by one lane, which then hands its inverse to the others.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "tile/epilogue.cuh"
#include "tile/named_barrier.cuh"

namespace kiln {

// Reduce-scatters maxima over the lanes that differ in the bits from Distance down to Nearest. Each step
// keeps half of them, so the nth of those lanes ends with the nth part at the front of its array.
template <int Distance, int Nearest, int Count>
void share_out_maxima(float* maxima) {
  if constexpr (Distance >= Nearest) {
    constexpr int half = Count / 2, kept = greater(half, 1);
    const bool is_upper = (lane_index() & Distance) != 0;
#pragma unroll
    for (int i = 0; i < kept; ++i) {
      const float theirs = __shfl_xor_sync(full_mask, is_upper ? maxima[i] : maxima[half + i], Distance);
      maxima[i] = max_or_nan(is_upper ? maxima[half + i] : maxima[i], theirs);
    }
    share_out_maxima<Distance / 2, Nearest, kept>(maxima);
  }
}

template <class Config, class Rows>
class FragmentQuantizer {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;
  static constexpr int subtile_n = Config::subtile_n;
  using Fragment = float[subtile_n / 2];

  // What a warp needs for blocks that run down the columns. Its maxima alternate between two places, so that
  // it may go on to the next subtile while another warp still reads them.
  struct alignas(16) Exchange {
    float maxima[2][subtile_n];
    float inverses[subtile_n];
  };

  // The warps' exchanges lie Config::warp_staging bytes apart.
  FragmentQuantizer(const Params& params, u8* exchange) : params_(params), exchange_(exchange) {}

  // The subtile at `corner` starts at column `first` of the tile.
  template <class Quantized>
  void scale(const Fragment& values, const Origin& corner, int first, Fragment& scaled) {
    float* own = maxima_[Quantized::result - Epilogue::outputs - Epilogue::reductions] + first / 16;
    if constexpr (Quantized::rows == 1) {
      scale_rows<Quantized>(values, corner, own, scaled);
    } else {
      scale_columns<Quantized>(values, corner, own, scaled);
    }
  }

  // Stores the scales of all the subtiles of the 16 rows at `origin`.
  template <class Quantized>
  void store_scales(const Origin& origin) const {
    const auto view = Quantized::scales(params_, origin);
    const int lane = lane_index();
    const bool leads = Rows::place_of(threadIdx.x / 32) % divide_up(Quantized::rows, 16) == 0;
#pragma unroll
    for (int first = 0; first < Config::B::span; first += subtile_n) {
#pragma unroll
      for (int i = 0; i < owned<Quantized>; ++i) {
        int row = block_index<Quantized::rows>(origin.row);
        int column = block_index<Quantized::columns>(origin.column) + first / Quantized::columns;
        if constexpr (Quantized::rows == 1) {
          const int block = lane % 4 * shared<Quantized> / 4 + i;
          row += lane / 4 + block % 2 * 8;
          column += block / 2;
        } else {
          const int nth = lane / 4 * owned<Quantized> + i;
          column += fragment_column(lane, nth / 2 * 4 + nth % 2);
        }
        const float amax =
            maxima_[Quantized::result - Epilogue::outputs - Epilogue::reductions][first / 16 + i];
        store_if(leads && row < view.rows && column < view.columns, view.template at<1>(row, column),
                 BlockScale<Quantized>(amax).stored);
      }
    }
  }

 private:
  using Epilogue = typename Config::Epilogue;

  // The blocks of a subtile that a lane has a part of, and those whose scales are its own.
  template <class Quantized>
  static constexpr int shared = Quantized::rows == 1 ? 2 * subtile_n / Quantized::columns : subtile_n / 4;
  template <class Quantized>
  static constexpr int owned = divide_up(shared<Quantized>, Quantized::rows == 1 ? 4 : 8);

  // The largest magnitude of a lane's part of each block. Only a subtile `at_edge` pays for leaving out what
  // lies past the matrix.
  template <class BlockOf, int Blocks>
  void measure(const Fragment& values, const Origin& corner, bool at_edge, BlockOf block_of,
               float (&maxima)[Blocks]) const {
    const auto fold = [&](auto counts) {
      bool has_begun[Blocks] = {};
#pragma unroll
      for (int i = 0; i < subtile_n / 2; ++i) {
        const float magnitude = counts(i) ? fabsf(values[i]) : 0;
        maxima[block_of(i)] = has_begun[block_of(i)] ? max_or_nan(maxima[block_of(i)], magnitude) : magnitude;
        has_begun[block_of(i)] = true;
      }
    };
    if (!at_edge) return fold([](int) { return true; });
    const Origin at =
        corner.moved(fragment_row(fresh_lane_index(), 0), fragment_column(fresh_lane_index(), 0));
    fold([&](int i) {
      return at.row < params_.rows - fragment_row(0, i) &&
             at.column < params_.columns - fragment_column(0, i);
    });
  }

  // Four lanes share each row.
  template <class Quantized>
  void scale_rows(const Fragment& values, const Origin& corner, float* own, Fragment& scaled) const {
    static_assert(Quantized::columns % 8 == 0 && subtile_n % Quantized::columns == 0);
    constexpr int blocks = shared<Quantized>;
    const auto block_of = [](int i) { return i / (Quantized::columns / 2) * 2 + i / 2 % 2; };

    float maxima[blocks];
    measure(values, corner, Quantized::partial_columns && corner.column + subtile_n > params_.columns,
            block_of, maxima);
    share_out_maxima<2, 1, blocks>(maxima);

    float inverses[blocks];
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      const int i = block % owned<Quantized>;
      own[i] = maxima[i];
      inverses[block] = __shfl_sync(full_mask, BlockScale<Quantized>(own[i]).inverse, block * 4 / blocks, 4);
    }
#pragma unroll
    for (int i = 0; i < subtile_n / 2; ++i) scaled[i] = values[i] * inverses[block_of(i)];
  }

  // Eight lanes share each column, and a team of neighbouring warps shares each block.
  template <class Quantized>
  void scale_columns(const Fragment& values, const Origin& corner, float* own, Fragment& scaled) {
    static_assert(Quantized::columns == 1 && Quantized::rows % 16 == 0 && subtile_n % 32 == 0);
    constexpr int team = Quantized::rows / 16, columns = shared<Quantized>;
    const int lane = lane_index();
    const int warp = Rows::place_of(threadIdx.x / 32);
    const auto column_of = [](int i) { return i / 4 * 2 + i % 2; };
    // Where a lane's nth column lies in an Exchange. It reads four at once, free of bank conflicts.
    const auto place = [&](int nth) { return nth / 4 * 16 + lane % 4 * 4 + nth % 4; };

    float maxima[columns];
    measure(values, corner, corner.row + 16 > params_.rows, column_of, maxima);
    share_out_maxima<16, 4, columns>(maxima);

    const int first = place(lane / 4 * owned<Quantized>);
    const auto exchange_of = [&](int other) -> Exchange& {
      return *reinterpret_cast<Exchange*>(exchange_ + (other - warp) * Config::warp_staging);
    };
    Exchange& exchange = exchange_of(warp);
#pragma unroll
    for (int i = 0; i < owned<Quantized>; ++i) exchange.maxima[turn_][first + i] = own[i] = maxima[i];
    barrier_sync(NamedBarrier::column_maxima + warp / team, 32 * team);
#pragma unroll
    for (int other = 1; other < team; ++other) {
#pragma unroll
      for (int i = 0; i < owned<Quantized>; ++i)
        own[i] = max_or_nan(own[i], exchange_of(warp ^ other).maxima[turn_][first + i]);
    }
#pragma unroll
    for (int i = 0; i < owned<Quantized>; ++i)
      exchange.inverses[first + i] = BlockScale<Quantized>(own[i]).inverse;
    turn_ ^= 1;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < subtile_n / 2; ++i) scaled[i] = values[i] * exchange.inverses[place(column_of(i))];
  }

  const Params& params_;
  u8* exchange_;
  int turn_ = 0;
  float maxima_[greater(Epilogue::quantized, 1)][Config::B::span / 16];  // of the lane's own blocks
};

}  // namespace kiln
