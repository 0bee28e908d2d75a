// The index arithmetic of kernels, compiled for the host.
#include <doctest/doctest.h>

#include <random>
#include <set>
#include <tuple>

#include "jit/reference/device/score_function.cuh"
#include "kernel_src/tile/philox.cuh"
#include "tile/attention_order.cuh"
#include "tile/dq_layout.cuh"
#include "tile/mask.cuh"
#include "tile/schedule.cuh"

namespace kiln {
namespace {

template <int Bytes>
void check_swizzle() {
  std::set<int> places;
  for (int piece = 0; piece < Bytes; piece += 16) {
    std::set<int> banks;
    for (int row = 0; row < 8; ++row) {
      const int plain = row * Bytes + piece;
      // The PTX manual's form: bits 4 and up are XORed with bits 7 and up.
      CHECK(swizzle<Bytes>(row, piece) == (plain ^ (plain >> 7) % (Bytes / 16) << 4));
      banks.insert(swizzle<Bytes>(row, piece) % 128);
      places.insert(swizzle<Bytes>(row, piece));
    }
    CHECK(banks.size() == 8);
  }
  CHECK(places.size() == Bytes / 2);
}

}  // namespace

TEST_CASE("a swizzle is the hardware's, and spreads a column over all banks") {
  check_swizzle<32>();
  check_swizzle<64>();
  check_swizzle<128>();
}

TEST_CASE("a warp's accumulators cover its rows once") {
  std::set<std::pair<int, int>> elements;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 12; ++i) elements.emplace(fragment_row(lane, i), fragment_column(lane, i));
  }
  CHECK(elements.size() == 16 * 24);
  CHECK(*elements.rbegin() == std::pair(15, 23));
}

TEST_CASE("a schedule visits each tile once, whatever the raster group") {
  for (const int raster_group : {1, 3, 8, 64}) {
    const TileSchedule<128, 48, 2> schedule({1300, 200, {2, 3}}, raster_group);
    REQUIRE(schedule.count() == 11 * 5 * 6);
    std::set<std::tuple<int, int, int, int>> tiles;
    for (unsigned index = 0; index < schedule.count(); ++index) {
      const Position<2> at = schedule[index];
      CHECK((at.row % 128 == 0 && at.row < 1300 && at.column % 48 == 0 && at.column < 200 &&
             at.batch[0] < 2 && at.batch[1] < 3));
      tiles.emplace(at.batch[0], at.batch[1], at.row, at.column);
    }
    CHECK(tiles.size() == schedule.count());
  }
}

TEST_CASE("blocks that take every nth tile all get their share of the last rows") {
  for (const int grid_rows : {2, 3, 6}) {
    const TileSchedule<1, 1, 0> schedule({grid_rows, 66}, 8);
    for (unsigned block = 0; block < 66; ++block) {
      int last_rows = 0;
      for (unsigned tile = block; schedule.reaches(tile); tile += 66)
        last_rows += schedule[tile].row == grid_rows - 1 ? 1 : 0;
      CHECK(last_rows == 1);
    }
  }
}

TEST_CASE("attention visits each tile once, and a section's last tiles first") {
  for (const unsigned section : {1, 3, 7, 1 << 20}) {
    const AttentionOrder order{.batch_heads = 7, .tiles = 5, .splits = 2, .section = section};
    std::set<std::tuple<int, int, int>> places;
    for (unsigned index = 0; index < order.count(); ++index)
      places.emplace(order[index].split, order[index].batch_head, order[index].tile);
    CHECK(places.size() == 70);
    CHECK(*places.rbegin() == std::tuple(1, 6, 4));
    CHECK(order[lesser(section, 7U) - 1].tile == 4);
    CHECK(order[lesser(section, 7U)].tile == 3);
  }
  // The seventh head starts with the fourth to the sixth.
  const AttentionOrder uneven{.batch_heads = 7, .tiles = 5, .splits = 1, .section = 3};
  CHECK(uneven[18].batch_head == 6);
  CHECK(uneven[18].tile == 4);
  const AttentionOrder long_tail{.batch_heads = 7, .tiles = 5, .splits = 1, .section = 2, .last_section = 4};
  CHECK(long_tail[14].batch_head == 6);
  CHECK(long_tail[14].tile == 4);
}

TEST_CASE("a packed sequence has enough tiles before the next starts") {
  for (int offset = 0; offset < 40; ++offset) {
    for (int length = 0; length < 40; ++length) {
      CHECK(first_packed_tile(4, offset + length, 16) - first_packed_tile(3, offset, 16) >=
            divide_up(length, 16));
    }
  }
}

TEST_CASE("block ranges agree with the mask, key by key") {
  constexpr int block_keys = 16;
  std::mt19937 random(1);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  const auto window = [&] { return below(3) == 0 ? longest_sequence : below(40); };
  for (int round = 0; round < 2000; ++round) {
    const Mask mask{below(100), below(120) - 60, window(), window()};
    const int first_query = below(60);
    const Interval queries{first_query, first_query + 1 + below(20)};
    for (int block = 0; block < 8; ++block) {
      int seen = 0;
      for (int query = queries.first; query < queries.end; ++query) {
        for (int key = block * block_keys; key < (block + 1) * block_keys; ++key) {
          const int ahead = key - query - mask.diagonal;
          seen += key < mask.keys && -ahead <= mask.left && ahead <= mask.right ? 1 : 0;
        }
      }
      REQUIRE(mask.visible_blocks<block_keys>(queries).contains(block) == (seen > 0));
      REQUIRE(mask.unmasked_blocks<block_keys>(queries).contains(block) ==
              (seen == block_keys * (queries.end - queries.first)));
    }
  }
}

TEST_CASE("the pieces of an interval join up and differ by at most one") {
  for (const int parts : {1, 4, 30}) {
    int next = 3;
    for (int part = 0; part < parts; ++part) {
      const Interval piece = Interval{3, 25}.piece(part, parts);
      CHECK(piece.first == next);
      CHECK((piece.end - piece.first == 22 / parts || piece.end - piece.first == 22 / parts + 1));
      next = piece.end;
    }
    CHECK(next == 25);
  }
}

TEST_CASE_TEMPLATE("the sums of dQ fill their slot, in patches that all lie alike", Sums, DqByRegister<48>,
                   DqByLane<48>) {
  std::set<int> places;
  for (int query = 0; query < 48; ++query) {
    for (int column = 0; column < 64; ++column) {
      const int down = query % Sums::patch_queries;
      const int across = column % Sums::patch_columns;
      const int patch = Sums::index(query - down, column - across);
      REQUIRE(patch % 4 == 0);
      REQUIRE(Sums::index(query, column) == patch + Sums::index(down, across));
      places.insert(Sums::index(query, column));
    }
  }
  CHECK(places.size() == 48 * 64);
  CHECK(*places.rbegin() == 48 * 64 - 1);
}

TEST_CASE("both forms of Philox give the known answers of Random123") {
  constexpr unsigned answers[][5] = {{0, 0, 0, 0x257a3673, 0xcd26be2a},
                                     {~0U, ~0U, ~0U, 0xab302c4d, 0x3dc9d239},
                                     {0x243f6a88, 0x85a308d3, 0x13198a2e, 0xbedbbe6b, 0xe4c770b3}};
  for (const auto& row : answers) {
    const Philox words = philox(row[0], row[1], row[2]);
    CHECK((words.first == row[3] && words.second == row[4]));
    CHECK(reference::philox(std::uint64_t{row[0]} << 32 | row[1], row[2]) ==
          (std::uint64_t{row[3]} << 32 | row[4]));
  }
}

TEST_CASE("a tile visits the blocks that any of its rows sees, and masks those that not all see whole") {
  MaskSpan span = MaskSpan::of_no_rows();
  CHECK(span.visible_blocks<64>().empty());
  span.add(MaskSpan::of_row({70, 400}, 330));
  span.add(MaskSpan::of_row({128, 450}, 322));
  CHECK((span.visible_blocks<64>().first == 1 && span.visible_blocks<64>().end == 8));
  CHECK((span.unmasked_blocks<64>().first == 2 && span.unmasked_blocks<64>().end == 6));
  span.add(MaskSpan::of_row({128, 450}, 321));
  CHECK(span.unmasked_blocks<64>().empty());
}

}  // namespace kiln
