// What one lane of gemm/sm80/mma_stream.cuh holds of a row of A, or of a column of B, for one step of K.
//
// It holds runs of neighbouring k, where mma.sync expects pairs that lie apart. Both operands are dealt
// out alike, so only the order of the terms changes.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "ptx/thread.cuh"
#include "tile/widen.cuh"

namespace kiln {

// A warp's rows of A for one step. Beside narrow weights, a lane's run of A is long, and a warp that loaded
// its runs directly would use a quarter of each cache line at a time. So the rows come through shared memory.
template <class Config>
struct alignas(128) StepRows {
  static constexpr int piece_k = 128 / bits_of<typename Config::A::Stored>;
  static constexpr int row_pieces = Config::tile_k / piece_k;

  // What lies past the ends reads as zeros.
  template <class View>
  void fetch(const View& view, int first_row, int row_end, int k, int k_end) {
    const int row = lane_index() / row_pieces;
    const int piece = lane_index() % row_pieces;
    const int rows_left = k + piece * piece_k < k_end ? row_end - first_row - row : 0;
    const u8* source = reinterpret_cast<const u8*>(view.base + (first_row + row) * view.row_stride) +
                       16 * u64{static_cast<u32>(k) / piece_k + piece};
#pragma unroll
    for (int down = 0; down < Config::tile_m; down += 32 / row_pieces)
      cp_async_or_zero(address(row + down, piece), source + down * view.row_stride * sizeof(*view.base),
                       down < rows_left);
  }

  u32 address(int row, unsigned piece) const {
    const unsigned index = row % 8 * row_pieces + piece;
    return shared_address(bytes) + row / 8 * 128 * row_pieces + swizzle<128>(index / 8, index % 8 * 16);
  }

  u8 bytes[Config::tile_m * row_pieces * 16];
};

template <class Config, class Side>
class LaneShare {
 public:
  using Element = typename Side::Element;
  using Stored = typename Side::Stored;

  // From one row of stored bytes. K from `end` on reads as zeros.
  template <class View>
  void fetch(const View& view, int outer, int k, int end) {
    const u8* line = reinterpret_cast<const u8*>(view.base + outer * view.row_stride);
#pragma unroll
    for (int i = 0; i < runs * pieces; ++i) {
      const unsigned first = first_k(k, i / pieces);
      stream_or_zero(words_[i / pieces][i % pieces], line + u64{first / run} * run_bytes + i % pieces * 16,
                     first < end);
    }
  }

  // From row `outer` of a step's rows in shared memory.
  void read(const StepRows<Config>& rows, int outer) {
#pragma unroll
    for (int i = 0; i < runs * pieces; ++i)
      load_shared(rows.address(outer, first_k(0, i / pieces) / run * pieces + i % pieces),
                  words_[i / pieces][i % pieces]);
  }

  // `Source` is Side or its dual.
  template <class Source, class Params, class Origin>
  void fetch_scales(const Params& params, const Origin& origin, int outer, int k) {
    if constexpr (Side::scaling == Scaling::elements) {
#pragma unroll
      for (int i = 0; i < runs * blocks; ++i) {
        scales_[i / blocks][i % blocks] =
            Source::scales(params, origin).at(outer, first_k(k, i / blocks) + i % blocks * Side::block)->bits;
      }
    }
  }

  // MXFP4 needs one multiplication to widen and one to scale. One does both where their product is finite in
  // bf16, which is for scales up to 2.
  static constexpr bool can_fold() {
    if constexpr (Side::scaling == Scaling::elements)
      return is_same<Stored, e2m1> && is_same<typename Side::Scale, e8m0>;
    return false;
  }
  bool folds() const {
    bool all = true;
#pragma unroll
    for (int i = 0; i < runs * blocks; ++i) all &= scales_[i / blocks][i % blocks] <= 128;
    return all;
  }

  // The lane's eight k of number `index`, as four pairs.
  template <bool Folded = false>
  void take(int index, u32 (&pairs)[4]) const {
    const int which = index / (run / 8), first = index % (run / 8) * 8;
    const u32* words = &words_[which][first * bits / 128][first * bits / 32 % 4];
    if constexpr (Folded) {
      spread_e2m1<Element>(words[0], pairs);
      multiply_all(pairs, (scales_[which][first / Side::block] + 126) * 0x00800080);
    } else {
      widen_eight(words, pairs);
      if constexpr (Side::scaling == Scaling::elements)
        multiply_all(pairs, prepare_scale<Side>(
                                typename Side::Scale{static_cast<u8>(scales_[which][first / Side::block])}));
    }
  }

 private:
  static constexpr int bits = bits_of<Stored>;
  static constexpr int run = Config::run;
  static constexpr int runs = Config::tile_k / (4 * run);
  static constexpr int pieces = run * bits / 128;
  static constexpr int run_bytes = 16 * pieces;
  static constexpr int blocks = divide_up(run, greater(Side::block, 16));

  static int first_k(int k, int index) { return k + (4 * index + lane_index() % 4) * run; }

  static void multiply_all(u32 (&pairs)[4], u32 factor) {
#pragma unroll
    for (u32& pair : pairs) pair = multiply_pairs<Element>(pair, factor);
  }

  // e2m1 widens fastest to pairs of elements that are four apart, and the other operand follows it.
  static void widen_eight(const u32* words, u32 (&pairs)[4]) {
    if constexpr (bits == 4) {
      spread_e2m1<Element>(words[0], pairs);
      multiply_all(pairs, e2m1_factor<Element>);
    } else {
      u32 plain[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (bits == 8) {
          plain[i] = widen_pair<Element, Stored>(words[i / 2] >> i % 2 * 16 & 0xffff);
        } else {
          plain[i] = words[i];
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        pairs[i] =
            run == 32 ? __byte_perm(plain[i / 2], plain[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632) : plain[i];
    }
  }

  u32 words_[runs][pieces][4];
  u32 scales_[runs][blocks];
};

}  // namespace kiln
