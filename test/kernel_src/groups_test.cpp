// The schedules of grouped GEMMs, compiled for the host.
#include "tile/groups.cuh"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace kiln {
namespace {

constexpr int tile_rows = 8, tile_columns = 4, rows = 50, columns = 7, k = 33, groups = 5;

// Sorted for even seeds. For odd ones they fall, and pass both ends.
std::vector<int> random_offsets(unsigned seed, int extent) {
  std::mt19937 random(seed);
  std::vector<int> offsets(groups + 1);
  for (int& offset : offsets)
    offset = static_cast<int>(random() % (extent + 1 + seed % 2 * 40) - seed % 2 * 20);
  if (seed % 2 == 0) std::sort(offsets.begin(), offsets.end());
  return offsets;
}

std::vector<int> made_safe(std::vector<int> offsets, int extent) {
  int least = 0;
  for (int& offset : offsets) least = offset = std::clamp(offset, least, extent);
  return offsets;
}

// Three blocks share the tiles. `visit` sees each row of each tile that is stored.
template <GroupForm Form, class Visit>
int walk(const std::vector<int>& offsets, Visit visit) {
  const auto offset_at = [&](int index) { return offsets.at(index); };
  int tiles = 0, stored = 0;
  for (unsigned block = 0; block < 3; ++block) {
    GroupSchedule<Form, tile_rows, tile_columns, decltype(offset_at)> schedule(
        {rows, columns, {groups}, {rows, rows, 0, k}}, 2, offset_at);
    for (unsigned tile = block; schedule.reaches(tile); tile += 3, ++tiles) {
      const Position<1> at = schedule[tile];
      REQUIRE((at.row >= 0 && at.bounds.row_end <= rows && at.batch[0] >= 0 && at.batch[0] < groups));
      for (int row = at.row; row < std::min(at.row + tile_rows, at.bounds.row_end); ++row, ++stored)
        visit(at, row);
    }
  }
  CHECK(stored == (Form == GroupForm::packed_rows ? 1 : groups) * rows * 2);
  return tiles;
}

}  // namespace

TEST_CASE("whatever the offsets, each packed row is stored once, as its group's or as spare") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const std::vector<int> offsets = random_offsets(seed, rows), safe = made_safe(offsets, rows);
    std::vector<int> visits(rows);
    const int tiles = walk<GroupForm::packed_rows>(offsets, [&](const Position<1>& at, int row) {
      ++visits.at(row);
      const bool is_live = row >= safe.front() && row < safe.back();
      REQUIRE((row < at.bounds.live_end) == is_live);
      REQUIRE((!is_live || (safe[at.batch[0]] <= row && row < safe[at.batch[0] + 1])));
    });
    CHECK(visits == std::vector<int>(rows, 2));
    CHECK(tiles <= (divide_up(rows, tile_rows) + groups + 1) * 2);
  }
}

TEST_CASE("a pair's blocks cover each element once, and both have rows in every tile") {
  for (const int raster_group : {1, 2, 8}) {
    for (const int across : {1, 2, 5}) {
      for (int height = 0; height < 45; ++height) {
        const PairSchedule<4, 1> schedule({height, across}, raster_group);
        std::vector<int> visits(static_cast<std::size_t>(height) * across);
        for (unsigned index = 0; index < 2 * schedule.count(); ++index) {
          const Position<0> tile = schedule[index / 2];
          const int block = static_cast<int>(index % 2);
          const Position<0> at =
              tile.bounds.is_side_by_side ? tile.moved(0, block) : tile.moved(2 * block, 0);
          REQUIRE(at.row < height);
          for (int row = at.row; row < std::min(at.row + 2, height) && at.column < across; ++row)
            ++visits.at(row * across + at.column);
        }
        CHECK(visits == std::vector<int>(visits.size(), 1));
      }
    }
  }
}

TEST_CASE("masked rows are live up to their group's count") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const std::vector<int> counts = random_offsets(seed, rows);
    walk<GroupForm::masked_rows>(counts, [&](const Position<1>& at, int row) {
      REQUIRE((row < at.bounds.live_end) == (row < counts[at.batch[0]]));
    });
  }
}

TEST_CASE("a packed K is divided within its extent") {
  for (unsigned seed = 0; seed < 40; ++seed) {
    const std::vector<int> offsets = random_offsets(seed, k), safe = made_safe(offsets, k);
    walk<GroupForm::packed_k>(offsets, [&](const Position<1>& at, int row) {
      REQUIRE((at.bounds.k_begin == safe[at.batch[0]] && at.bounds.k_end == safe[at.batch[0] + 1]));
      REQUIRE((row < at.bounds.live_end) == (at.bounds.k_begin < at.bounds.k_end));
    });
  }
}

}  // namespace kiln
