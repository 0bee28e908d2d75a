// The block scales of one operand's part of a stage.
//
// Their rows seldom start on the boundaries that a copy needs, and their layouts are many. So each scale
// comes by itself, within the aligned word that holds it, and the thread that fetched it then prepares it in
// place.
#pragma once

#include "ptx/global.cuh"
#include "ptx/shared.cuh"
#include "tile/layout.cuh"
#include "tile/widen.cuh"

namespace kiln {

template <class Side, int TileK, int Threads>
struct StagedScales {
  static constexpr int blocks = divide_up(TileK, Side::block);

  // `scales` is a Lookup. Its rows from `outer` go to those from `first` here.
  template <class Scales>
  void fetch(const Scales& scales, int first, int outer, int k, int thread) {
    each_scale(scales, first, outer, k, thread, [](u32& word, const auto* source, int byte) {
      cp_async_padded<4>(shared_address(&word), reinterpret_cast<const u8*>(source) - byte,
                         byte + sizeof(*source));
    });
  }

  // Once the thread's copies have landed.
  template <class Scales>
  void prepare(const Scales& scales, int first, int outer, int k, int thread) {
    each_scale(scales, first, outer, k, thread, []<class Scale>(u32& word, const Scale*, int byte) {
      if constexpr (sizeof(Scale) < 4)
        word = prepare_scale<Side>(Scale{static_cast<decltype(Scale::bits)>(word >> 8 * byte)});
    });
  }

  u32 at(int row, unsigned k) const { return words[row][k / Side::block]; }

  template <class Scales, class Visit>
  void each_scale(const Scales& scales, int first, int outer, int k, unsigned thread, Visit visit) {
    static_assert(Threads % blocks == 0);
    const int block = thread % blocks;
#pragma unroll
    for (int pass = 0; pass < Side::span; pass += Threads / blocks) {
      const int row = pass + thread / blocks;
      if (pass + Threads / blocks > Side::span && row >= Side::span) break;
      const auto* source = scales.at(outer + row, k + block * Side::block);
      visit(words[first + row][block], source, reinterpret_cast<u64>(source) % 4);
    }
  }

  // An odd pitch puts neighbouring rows on different banks.
  u32 words[Side::extent][blocks | 1];
};

}  // namespace kiln
