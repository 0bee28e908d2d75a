// The block scales of a stage, as Blackwell's tensor cores take them: in chunks of 128 rows by 4 blocks, each
// in the swizzled layout.
//
// Config has the members that gemm/sm90/stage.cuh lists, and for example:
//
//   static constexpr int scale_block = 32;  // elements of K for each scale; 0 without scales
//   static constexpr int k_chunks = 1;      // chunks along a stage's K
//   static constexpr int scale_piece = 16;  // in A and in B: a chunk's bytes that lie together in memory
#pragma once

#include "gemm/sm90/stage.cuh"
#include "ptx/global.cuh"
#include "tile/view.cuh"

namespace kiln {

template <class Config, class Side>
struct alignas(16) ScaleChunks {
  static constexpr int chunk_bytes = 512;
  static constexpr int across = divide_up(Side::extent, 128);

  // Of the word with a row's four scales. The next three words are those of the rows 32, 64 and 96 further.
  u32 address(int k_chunk, int row) const {
    return shared_address(bytes[k_chunk][row / 128]) + swizzled_scale(row, 0);
  }

  u8 bytes[Config::k_chunks][across][chunk_bytes];
};

template <class Config, bool HasScales = Config::block_scales>
struct ChunkPipeline : Pipeline<Config::stages> {
  static constexpr int reader_threads = 32, scale_warps = 1, scale_arrivals = 32;
};

template <class Config>
struct ChunkPipeline<Config, true> : ChunkPipeline<Config, false> {
  ScaleChunks<Config, typename Config::A> a_scales[Config::stages];
  ScaleChunks<Config, typename Config::B> b_scales[Config::stages];
};

// Used by a whole warp, each of whose lanes arrives on a stage's barrier. Scales past an edge repeat the
// edge, since padding may hold NaN.
template <class Config>
class ChunkProducer {
 public:
  using Params = typename Config::Params;
  using Origin = Position<Config::batch_axes>;

  ChunkProducer(const Params& params, ChunkPipeline<Config>& pipeline)
      : params_(params), pipeline_(pipeline) {}

  void load(const Origin& origin, int first_step, int end_step) {
#pragma unroll 1
    for (int step = first_step; step < end_step; ++step) {
      state_.wait_until_empty(pipeline_);
      fetch(pipeline_.a_scales[state_.stage], origin, origin.row, step);
      fetch(pipeline_.b_scales[state_.stage], origin, origin.column, step);
      if constexpr (Config::A::scale_piece > 1) {
        pipeline_.full[state_.stage].arrive_after_cp_async();
      } else {
        pipeline_.full[state_.stage].arrive_if(true);
      }
      state_.advance();
    }
  }

  // Copies must not outlive the threads that started them.
  void finish() const { cp_async_wait_all(); }

 private:
  static constexpr int chunk_k = 4 * Config::scale_block;

  template <class Side>
  void fetch(ScaleChunks<Config, Side>& chunks, const Origin& origin, int first, int step) const {
    constexpr int piece = Side::scale_piece, piece_rows = piece == 16 ? 128 : 32;
#pragma unroll 1
    for (int base = 0; base < Side::extent; base += piece_rows) {
      const unsigned row = base + lane_index();
#pragma unroll
      for (int k_chunk = 0; k_chunk < Config::k_chunks; ++k_chunk) {
        const auto scale = [&](int block) {
          const int k = (step * Config::k_chunks + k_chunk) * chunk_k + block * Config::scale_block;
          return Side::scale(params_, origin, row / Side::span, first + row % Side::span, k);
        };
        if constexpr (piece == 1) {
          store_shared(chunks.address(k_chunk, row),
                       scale(0)->bits | scale(1)->bits << 8 | scale(2)->bits << 16 | scale(3)->bits << 24);
        } else {
          const u64 start = reinterpret_cast<u64>(scale(0)) / piece * piece;
          cp_async_padded<piece>(chunks.address(k_chunk, row), reinterpret_cast<const void*>(start), piece);
        }
      }
    }
  }

  const Params& params_;
  ChunkPipeline<Config>& pipeline_;
  PipelineState<Config::stages> state_;
};

}  // namespace kiln
