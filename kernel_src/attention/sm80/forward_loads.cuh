// The shared memory of the mma.sync attention kernel, and the cp.async copies that fill it from every thread.
#pragma once

#include "attention/sm80/tile_copy.cuh"
#include "attention/work.cuh"
#include "tile/several.cuh"
#include "tile/shared_tile.cuh"

namespace kiln {

template <class Config>
struct MmaAttentionShared {
  // The columns past a head's size hold zeros.
  static constexpr int padded(int bytes) { return divide_up(bytes, 64) * 64; }
  template <class Element, int Rows, int HeadSize, int Bytes = padded(HeadSize * sizeof(Element))>
  using Tile = SharedTile<Element, Rows, Bytes / sizeof(Element), Bytes % 128 == 0 ? 128 : 64>;
  template <int HeadSize>
  using QueryTile = Tile<typename Config::Element, Config::tile_m, HeadSize>;
  template <int HeadSize>
  using KeyTile = Tile<typename Config::ElementKv, Config::tile_n, HeadSize>;

  alignas(1024) QueryTile<Config::head_size> q;
  KeyTile<Config::head_size> k[Config::stages];
  KeyTile<Config::value_size> v[Config::stages];
  [[no_unique_address]] Several<QueryTile<Config::value_size>, Config::has_qv> qv;
  Work work;  // here, it takes no registers from the main loop
};

// `row_of` takes a RowIndex.
template <class Config, int HeadSize, int Vector, class Tile>
void load_queries(Tile& tile, const Work& work, auto row_of, i64 column_stride) {
  using Copy = TileCopy<typename Config::Element, Tile, Config::threads, HeadSize, Vector>;
  Copy::start(tile, column_stride, [&](int pass) -> Copy::Source {
    const unsigned row = Copy::first_row() + pass * Copy::down;
    const int query = work.queries.first + row % Config::tile_queries;
    const int head = row / Config::tile_queries;
    const auto* start = row_of(
        RowIndex{0, Config::packed_queries ? 0 : work.sequence, work.query_base + query, work.head + head});
    return {Copy::moved(start, Copy::first_column(), column_stride),
            query < work.queries.end && head < Config::pack};
  });
}

template <class Config>
void load_q(const typename Config::Params& params, MmaAttentionShared<Config>& shared, const Work& work) {
  load_queries<Config, Config::head_size, Config::q_vector>(
      shared.q, work, [&](const RowIndex& at) { return Config::q(params, at); }, params.q_column_stride);
  if constexpr (Config::has_qv)
    load_queries<Config, Config::value_size, Config::qv_vector>(
        shared.qv[0], work, [&](const RowIndex& at) { return Config::qv(params, at); },
        params.qv_column_stride);
}

// Loads a tile's blocks of K or of V, which must be asked for in order.
template <class Config, bool IsV>
class KvLoader {
 public:
  using Params = typename Config::Params;
  static constexpr int size = IsV ? Config::value_size : Config::head_size;
  using Copy =
      TileCopy<typename Config::ElementKv, typename MmaAttentionShared<Config>::template KeyTile<size>,
               Config::threads, size, IsV ? Config::v_vector : Config::k_vector>;

  KvLoader(const Params& params, const Work& work) : params_(params) {
    RowIndex at{.head = static_cast<int>(static_cast<unsigned>(work.head) / params.heads_per_key_head)};
    if constexpr (Config::page_size == 0) {
      at.batch = Config::packed_keys ? 0 : work.sequence;
      at.token = work.key_base + work.blocks.first * Config::tile_n + Copy::first_row();
    }
    next_ = Copy::moved(IsV ? Config::v(params, at) : Config::k(params, at), Copy::first_column(),
                        column_stride());
    fence_operand(next_);
  }

  void load(const Work& work, int block, typename Copy::Tile& tile) {
    const int first_key = block * Config::tile_n;
    if constexpr (Config::page_size == 0) {
      const int keys_left = work.mask.keys - first_key - Copy::first_row();
      Copy::start(tile, column_stride(), [&](int pass) -> Copy::Source {
        const auto* piece = next_;
        next_ += Copy::down * token_stride();
        // Otherwise the compiler keeps the address in parts, which take several times the registers.
        fence_operand(next_);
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
        const i64 offset = __shfl_sync(full_mask, own, pass * together + lane / Copy::across);
        return {next_ + offset, offset >= 0};
      });
    }
  }

 private:
  static constexpr i64 absent = -16;  // keeps an address aligned

  // Absent are a page that is not needed, and one outside the pool.
  i64 offset_in_pool(const Work& work, int key) const {
    if (!needs_page_of<Config>(work, key)) return absent;
    const unsigned place = paged_place<Config>(work, key);
    const unsigned page =
        params_.page_table[work.sequence * params_.page_table_stride + place / Config::page_size];
    if (page >= static_cast<unsigned>(params_.pages)) return absent;
    return page * (IsV ? params_.v_batch_stride : params_.k_batch_stride) +
           place % Config::page_size * token_stride();
  }

  i64 token_stride() const { return IsV ? params_.v_token_stride : params_.k_token_stride; }
  i64 column_stride() const { return IsV ? params_.v_column_stride : params_.k_column_stride; }

  const Params& params_;
  // This thread's next piece; with pages, its piece of the pool's first row.
  const typename Config::ElementKv* next_;
};

}  // namespace kiln
