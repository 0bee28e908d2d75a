// Starts the copies of queries, keys and values to shared memory, with every thread of a block. Rows that a
// sequence does not have become zeros and are not read: a weight of 0 would not cancel a NaN among them.
#pragma once

#include "attention/mma_shared.cuh"
#include "ptx/global.cuh"

namespace kiln {

// Neighbouring threads take the 16-byte pieces of one row of a box, and each has a row in every pass.
// `Vector` elements can move at once.
template <class Element, class Destination, int Threads, int HeadSize, int Vector>
struct TileCopy {
  using Tile = Destination;
  static constexpr int piece_columns = 16 / sizeof(Element);
  static constexpr int across = Tile::box_columns / piece_columns;
  static constexpr int down = Threads / across;
  static constexpr int passes = Tile::rows / down;
  static_assert(Tile::rows % down == 0 && down % 8 == 0);

  static int first_row() { return threadIdx.x / across; }
  static int first_column() { return threadIdx.x % across * piece_columns; }
  static const Element* moved(const Element* start, int columns, i64 column_stride) {
    return start + (Vector > 1 ? columns : columns * column_stride);
  }

  struct Source {
    const Element* piece;  // at this thread's first column
    bool is_live;
  };

  // Calls source_of(pass) for each pass in turn.
  template <class SourceOf>
  static void start(Tile& tile, i64 column_stride, SourceOf source_of) {
    const u32 first = tile.address(first_row(), first_column());
#pragma unroll
    for (int pass = 0; pass < passes; ++pass) {
      const Source source = source_of(pass);
#pragma unroll
      for (int column = 0; column < HeadSize; column += Tile::box_columns) {
        const bool is_in_head = column + Tile::box_columns <= HeadSize || column + first_column() < HeadSize;
        copy_piece(first + 16 * Tile::step_to(pass * down, column),
                   moved(source.piece, column, column_stride), column_stride, source.is_live && is_in_head);
      }
    }
  }

 private:
  static void copy_piece(u32 destination, const Element* source, i64 column_stride, bool copies) {
    constexpr int bytes = Vector * sizeof(Element);
    if constexpr (bytes >= 4) {
#pragma unroll
      for (int i = 0; i < 16 / bytes; ++i)
        copy_padded<bytes>(destination + i * bytes, source + i * Vector, copies ? bytes : 0);
    } else {
      // Too narrow for cp.async. Unrolled further, the loads would take the products' registers.
#pragma unroll 4
      for (int i = 0; i < piece_columns; ++i, source += column_stride)
        store_shared_low<sizeof(Element)>(destination + i * sizeof(Element), copies ? source->bits : 0);
    }
  }
};

template <class Config, int Rows, int HeadSize, int Vector>
using RowCopy =
    TileCopy<typename Config::Element, typename MmaAttentionShared<Config>::template Tile<Rows, HeadSize>,
             Config::threads, HeadSize, Vector>;

template <class Config>
void load_queries(const typename Config::Params& params, MmaAttentionShared<Config>& shared,
                  const Work& work) {
  using Copy = RowCopy<Config, 64 * Config::groups, Config::head_size, Config::q_vector>;
  Copy::start(shared.queries, params.q_column_stride, [&](int pass) -> Copy::Source {
    const unsigned row = Copy::first_row() + pass * Copy::down;
    const int query = work.queries.first + row % Config::tile_queries;
    const int head = row / Config::tile_queries;
    const auto* start = Config::q(
        params, {0, Config::packed_queries ? 0 : work.sequence, work.query_base + query, work.head + head});
    return {Copy::moved(start, Copy::first_column(), params.q_column_stride),
            query < work.queries.end && head < Config::pack};
  });
}

// Loads a tile's blocks of K or of V, which must be asked for in order.
template <class Config, bool IsValues>
class BlockStream {
 public:
  using Params = typename Config::Params;
  using Copy = RowCopy<Config, Config::tile_n, IsValues ? Config::value_size : Config::head_size,
                       IsValues ? Config::v_vector : Config::k_vector>;

  BlockStream(const Params& params, const Work& work) : params_(params) {
    typename Config::RowIndex at{
        .head = static_cast<int>(static_cast<unsigned>(work.head) / params.heads_per_key_head)};
    if constexpr (Config::page_size == 0) {
      at.batch = Config::packed_keys ? 0 : work.sequence;
      at.token = work.key_base + work.blocks.first * Config::tile_n + Copy::first_row();
    }
    next_ = Copy::moved(IsValues ? Config::v(params, at) : Config::k(params, at), Copy::first_column(),
                        column_stride());
    pin(next_);
  }

  void load(const Work& work, int block, typename Copy::Tile& tile) {
    const int first_key = block * Config::tile_n;
    if constexpr (Config::page_size == 0) {
      const int keys_left = work.mask.keys - first_key - Copy::first_row();
      Copy::start(tile, column_stride(), [&](int pass) -> Copy::Source {
        const auto* piece = next_;
        next_ += Copy::down * token_stride();
        // Or else the compiler keeps the address in parts, which take several times the registers.
        pin(next_);
        return {piece, pass * Copy::down < keys_left};
      });
    } else {
      // Each of a warp's rows is looked up by one lane.
      constexpr int together = 32 / Copy::across;
      static_assert(together * Copy::passes <= 32);
      const int lane = fresh_lane_index();
      const int row =
          lane / together % Copy::passes * Copy::down + threadIdx.x / 32 * together + lane % together;
      const i64 own = offset_in_pool(work, first_key + row);
      Copy::start(tile, column_stride(), [&](int pass) -> Copy::Source {
        const i64 offset = __shfl_sync(whole_warp, own, pass * together + lane / Copy::across);
        return {next_ + offset, offset >= 0};
      });
    }
  }

 private:
  static constexpr i64 absent = -16;  // keeps an address aligned

  // Absent are a key past the sequence's end, whose entry may be junk, and a page outside the pool.
  i64 offset_in_pool(const Work& work, int key) const {
    if (key >= work.mask.keys) return absent;
    const unsigned page =
        params_.page_table[work.sequence * params_.page_table_stride + key / unsigned{Config::page_size}];
    if (page >= static_cast<unsigned>(params_.pages)) return absent;
    return page * (IsValues ? params_.v_batch_stride : params_.k_batch_stride) +
           key % unsigned{Config::page_size} * token_stride();
  }

  i64 token_stride() const { return IsValues ? params_.v_token_stride : params_.k_token_stride; }
  i64 column_stride() const { return IsValues ? params_.v_column_stride : params_.k_column_stride; }

  const Params& params_;
  const typename Config::Element*
      next_;  // this thread's next piece; with pages, its piece of the pool's first row
};

}  // namespace kiln
