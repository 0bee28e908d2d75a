// What one lane of gemm/mma_stream.cuh holds of a row of A, or of a column of B, for one step of the depth.
//
// It holds runs of neighbouring depths, where mma.sync expects pairs that lie apart. Both operands are dealt
// out alike, so only the order of the terms changes.
#pragma once

#include "ptx/global.cuh"
#include "ptx/thread.cuh"
#include "tile/widen.cuh"

namespace kiln {

template <class Config, class Side>
class LaneShare {
 public:
  using Element = typename Side::Element;
  using Stored = typename Side::Stored;

  // `Source` is Side or its twin. Depths past the end read as zeros.
  template <class Source, class Params, class Origin>
  void fetch(const Params& params, const Origin& origin, int outer, int depth) {
#pragma unroll
    for (int i = 0; i < runs; ++i) {
      const unsigned first = first_depth(depth, i);
#pragma unroll
      for (int piece = 0; piece < pieces; ++piece) {
        load_or_zero<is_same<Side, typename Config::B>>(
            words_[i][piece], run_at(Source::data(params, origin), outer, first) + 16 * piece,
            first < params.k);
      }
      if constexpr (Side::scaling == Scaling::elements) {
#pragma unroll
        for (int block = 0; block < blocks; ++block)
          scales_[i][block] = Source::scales(params, origin).at(outer, first + block * Side::block)->bits;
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

  // The lane's eight depths of number `index`, as four pairs.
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
  static constexpr int blocks = divide_up(run, greater(Side::block, 16));

  static int first_depth(int depth, int index) { return depth + (4 * index + lane_index() % 4) * run; }

  template <class View>
  static const u8* run_at(const View& view, int outer, unsigned depth) {
    return reinterpret_cast<const u8*>(view.base + outer * view.row_stride) +
           u64{depth / run} * (16 * pieces);
  }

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
