// The simulator's layouts of Blackwell's instructions. The expected values were printed by the host-side
// layout code of NVIDIA's CUTLASS 4.7.0; never make them anew from Kiln. A map's rows give each bit of each
// input alone, and then a few mixed ones.
#include "test/simulator/layouts.h"

#include <doctest/doctest.h>

#include <vector>

namespace kiln::sim {
namespace {

// Each row has the inputs, and then the cell.
template <std::size_t Inputs>
void check_map(const std::vector<std::array<int, Inputs + 2>>& rows, auto cell_of) {
  for (const auto& row : rows) {
    CAPTURE(&row - rows.data());
    CHECK(cell_of(row.data()) == Cell{row[Inputs], row[Inputs + 1]});
  }
}

TEST_CASE("operands in shared memory") {
  struct Tile {
    u64 descriptor;
    int element_bits;
    bool is_mn_major;
    u32 address;
    std::vector<int> steps;
    std::vector<std::array<int, 3>> bytes;  // row, k, offset
  };
  const Tile tiles[] = {
      {0x4000404000012040,
       16,
       false,
       132096,
       {0, 2, 4, 6, 1024, 1026, 1028, 1030, 2048, 2050, 2052, 2054},
       {{1, 0, 144},
        {2, 0, 288},
        {4, 0, 576},
        {8, 0, 1024},
        {16, 0, 2048},
        {32, 0, 4096},
        {64, 0, 8192},
        {0, 1, 2},
        {0, 2, 4},
        {0, 4, 8},
        {0, 8, 16},
        {0, 16, 32},
        {0, 32, 64},
        {0, 64, 16384},
        {0, 128, 32768},
        {61, 51, 7862},
        {117, 176, 47792},
        {126, 68, 32616},
        {127, 191, 49038}}},
      {0x0000400800400040,
       16,
       false,
       1024,
       {0, 128},
       {{1, 0, 16},
        {2, 0, 32},
        {4, 0, 64},
        {8, 0, 128},
        {16, 0, 256},
        {32, 0, 512},
        {0, 1, 2},
        {0, 2, 4},
        {0, 4, 8},
        {0, 8, 1024},
        {0, 16, 2048},
        {3, 18, 2100},
        {41, 29, 3738},
        {58, 1, 930},
        {63, 31, 4094}}},
      {0x4000404004001040,
       16,
       true,
       66560,
       {0, 128, 256, 384, 512, 640, 768, 896},
       {{1, 0, 2},
        {2, 0, 4},
        {4, 0, 8},
        {8, 0, 16},
        {16, 0, 32},
        {32, 0, 64},
        {64, 0, 16384},
        {0, 1, 144},
        {0, 2, 288},
        {0, 4, 576},
        {0, 8, 1024},
        {0, 16, 2048},
        {0, 32, 4096},
        {0, 64, 8192},
        {14, 74, 9532},
        {20, 22, 2888},
        {47, 89, 11470},
        {127, 127, 32654}}},
      {0x4000404002000040,
       16,
       true,
       1024,
       {0, 128, 256, 384},
       {{1, 0, 2},
        {2, 0, 4},
        {4, 0, 8},
        {8, 0, 16},
        {16, 0, 32},
        {32, 0, 64},
        {64, 0, 8192},
        {128, 0, 16384},
        {0, 1, 144},
        {0, 2, 288},
        {0, 4, 576},
        {0, 8, 1024},
        {0, 16, 2048},
        {0, 32, 4096},
        {63, 20, 2622},
        {120, 19, 10688},
        {222, 35, 29068},
        {255, 63, 32654}}},
      {0x4000404000010040,
       8,
       false,
       1024,
       {0, 2, 4, 6},
       {{1, 0, 144},
        {2, 0, 288},
        {4, 0, 576},
        {8, 0, 1024},
        {16, 0, 2048},
        {32, 0, 4096},
        {64, 0, 8192},
        {0, 1, 1},
        {0, 2, 2},
        {0, 4, 4},
        {0, 8, 8},
        {0, 16, 16},
        {0, 32, 32},
        {0, 64, 64},
        {49, 122, 6378},
        {98, 16, 12592},
        {111, 19, 14307},
        {127, 127, 16271}}},
      {0x4000404004000040,
       8,
       true,
       1024,
       {0, 256, 512, 768},
       {{1, 0, 1},
        {2, 0, 2},
        {4, 0, 4},
        {8, 0, 8},
        {16, 0, 16},
        {32, 0, 32},
        {64, 0, 64},
        {128, 0, 16384},
        {0, 1, 144},
        {0, 2, 288},
        {0, 4, 576},
        {0, 8, 1024},
        {0, 16, 2048},
        {0, 32, 4096},
        {0, 64, 8192},
        {32, 69, 8944},
        {113, 127, 16257},
        {158, 24, 19486},
        {255, 127, 32655}}},
      {0x4000404000010040,
       4,
       false,
       1024,
       {0, 2, 4, 6},
       {{1, 0, 144},
        {2, 0, 288},
        {4, 0, 576},
        {8, 0, 1024},
        {16, 0, 2048},
        {32, 0, 4096},
        {64, 0, 8192},
        {0, 1, 0},
        {0, 2, 1},
        {0, 4, 2},
        {0, 8, 4},
        {0, 16, 8},
        {0, 32, 16},
        {0, 64, 32},
        {0, 128, 64},
        {0, 183, 91},
        {26, 221, 3406},
        {111, 154, 14269},
        {127, 255, 16271}}},
  };
  for (const auto& [descriptor, bits, is_mn_major, address, steps, bytes] : tiles) {
    for (const auto& [row, k, offset] : bytes) {
      const int step_k = 256 / bits;
      const MatrixDescriptor matrix(descriptor + steps.at(k / step_k));
      const u32 found = is_mn_major ? matrix.mn_major(row * bits / 8, k % step_k)
                                    : matrix.k_major(row, k % step_k * bits / 8);
      CHECK(found == address + offset);
    }
  }
}

TEST_CASE("instruction descriptors") {
  struct Expected {
    MmaKind kind;
    u32 bits;
    int m, n;
    InstructionDescriptor::Operand a, b;
    bool has_ue8m0_scales;
  };
  const Expected all[] = {
      {MmaKind::f16, 0x08400490, 128, 256, {"bf16", false, false, 0}, {"bf16", false, false, 0}, false},
      {MmaKind::f16, 0x08210490, 128, 128, {"bf16", false, false, 0}, {"bf16", false, true, 0}, false},
      {MmaKind::f16, 0x08308490, 128, 192, {"bf16", false, true, 0}, {"bf16", false, false, 0}, false},
      {MmaKind::f16, 0x10210490, 256, 128, {"bf16", false, false, 0}, {"bf16", false, true, 0}, false},
      {MmaKind::f16, 0x08202490, 128, 128, {"bf16", true, false, 0}, {"bf16", false, false, 0}, false},
      {MmaKind::f16, 0x08204490, 128, 128, {"bf16", false, false, 0}, {"bf16", true, false, 0}, false},
      {MmaKind::f16, 0x10388010, 256, 224, {"f16", false, true, 0}, {"f16", false, false, 0}, false},
      {MmaKind::f8f6f4, 0x08210010, 128, 128, {"e4m3", false, false, 0}, {"e4m3", false, true, 0}, false},
      {MmaKind::f8f6f4, 0x10400410, 256, 256, {"e4m3", false, false, 0}, {"e5m2", false, false, 0}, false},
      {MmaKind::f8f6f4, 0x08088090, 128, 32, {"e5m2", false, true, 0}, {"e4m3", false, false, 0}, false},
      {MmaKind::mxf8f6f4, 0x28a00000, 128, 128, {"e4m3", false, false, 1}, {"e4m3", false, false, 0}, true},
      {MmaKind::mxf8f6f4, 0x08a00010, 128, 128, {"e4m3", false, false, 0}, {"e4m3", false, false, 1}, true},
      {MmaKind::mxf8f6f4, 0x48c00030, 128, 256, {"e4m3", false, false, 2}, {"e4m3", false, false, 3}, true},
      {MmaKind::mxf8f6f4, 0x70c00430, 256, 256, {"e4m3", false, false, 3}, {"e5m2", false, false, 3}, true},
      {MmaKind::mxf8f6f4, 0x08b08080, 128, 192, {"e5m2", false, true, 0}, {"e4m3", false, false, 0}, true},
      {MmaKind::mxf4, 0x48c004a0, 128, 256, {"e2m1", false, false, 2}, {"e2m1", false, false, 2}, true},
      {MmaKind::mxf4, 0x50c00480, 256, 256, {"e2m1", false, false, 2}, {"e2m1", false, false, 0}, true},
      {MmaKind::mxf4nvf4, 0x10400480, 256, 256, {"e2m1", false, false, 0}, {"e2m1", false, false, 0}, false},
  };
  for (const Expected& expected : all) {
    CAPTURE(expected.bits);
    const InstructionDescriptor found(expected.kind, expected.bits);
    CHECK(found.is_known);
    CHECK(std::pair(found.m, found.n) == std::pair(expected.m, expected.n));
    for (const auto& [ours, theirs] : {std::pair(found.a, expected.a), {found.b, expected.b}}) {
      CHECK(ours.type == theirs.type);
      CHECK(ours.is_negated == theirs.is_negated);
      CHECK(ours.is_mn_major == theirs.is_mn_major);
      if (expected.kind >= MmaKind::mxf8f6f4) CHECK(ours.scale_id == theirs.scale_id);
    }
    CHECK(found.has_ue8m0_scales == expected.has_ue8m0_scales);
  }
  // Sums in f16, and e2m1 in whole bytes.
  CHECK_FALSE(InstructionDescriptor(MmaKind::f16, 0x08200000).is_known);
  CHECK_FALSE(InstructionDescriptor(MmaKind::mxf8f6f4, 0x08a01400).is_known);
}

TEST_CASE("loads, stores and scales of tensor memory") {
  check_map<2>({{1, 0, 0, 2},
                {2, 0, 0, 4},
                {4, 0, 1, 0},
                {8, 0, 2, 0},
                {16, 0, 4, 0},
                {0, 1, 0, 1},
                {0, 2, 8, 0},
                {0, 4, 0, 8},
                {0, 8, 0, 16},
                {2, 8, 0, 20},
                {10, 3, 10, 5},
                {11, 2, 10, 6},
                {31, 15, 15, 31}},
               [](const int* in) { return transfer_cell(TransferShape::of_16x256b, in[0], in[1]); });
  check_map<2>({{1, 0, 0, 1},
                {2, 0, 0, 2},
                {4, 0, 1, 0},
                {8, 0, 2, 0},
                {16, 0, 4, 0},
                {0, 1, 8, 0},
                {0, 2, 0, 4},
                {0, 4, 0, 8},
                {19, 7, 12, 15},
                {20, 3, 13, 4},
                {27, 2, 6, 7},
                {31, 7, 15, 15}},
               [](const int* in) { return transfer_cell(TransferShape::of_16x128b, in[0], in[1]); });
  check_map<1>({{1, 1, 0},
                {2, 2, 0},
                {4, 4, 0},
                {8, 8, 0},
                {16, 16, 0},
                {32, 0, 1},
                {64, 0, 2},
                {128, 0, 4},
                {83, 19, 2},
                {181, 21, 5},
                {255, 31, 7}},
               [](const int* in) { return scale_cell(in[0]); });
}

TEST_CASE("fragments of block-scaled mma.sync") {
  check_map<3>({{1, 0, 0, 0, 4},
                {2, 0, 0, 0, 8},
                {4, 0, 0, 1, 0},
                {8, 0, 0, 2, 0},
                {16, 0, 0, 4, 0},
                {0, 1, 0, 8, 0},
                {0, 2, 0, 0, 16},
                {0, 0, 1, 0, 1},
                {0, 0, 2, 0, 2},
                {12, 1, 0, 11, 0},
                {12, 2, 1, 3, 17},
                {19, 0, 2, 4, 14},
                {31, 3, 3, 15, 31}},
               [](const int* in) { return a_fragment_cell(in[0], in[1], in[2], 4); });
  check_map<3>({{1, 0, 0, 0, 4},
                {2, 0, 0, 0, 8},
                {4, 0, 0, 1, 0},
                {8, 0, 0, 2, 0},
                {16, 0, 0, 4, 0},
                {0, 1, 0, 0, 16},
                {0, 0, 1, 0, 1},
                {0, 0, 2, 0, 2},
                {0, 1, 2, 0, 18},
                {15, 0, 3, 3, 15},
                {28, 0, 0, 7, 0},
                {31, 1, 3, 7, 31}},
               [](const int* in) { return b_fragment_cell(in[0], in[1], in[2], 4); });
  check_map<3>({{1, 0, 0, 0, 8},
                {2, 0, 0, 0, 16},
                {4, 0, 0, 1, 0},
                {8, 0, 0, 2, 0},
                {16, 0, 0, 4, 0},
                {0, 1, 0, 8, 0},
                {0, 2, 0, 0, 32},
                {0, 0, 1, 0, 1},
                {0, 0, 2, 0, 2},
                {0, 0, 4, 0, 4},
                {20, 1, 1, 13, 1},
                {30, 3, 4, 15, 52},
                {30, 3, 5, 15, 53},
                {31, 3, 7, 15, 63}},
               [](const int* in) { return a_fragment_cell(in[0], in[1], in[2], 8); });
  check_map<3>({{1, 0, 0, 0, 8},
                {2, 0, 0, 0, 16},
                {4, 0, 0, 1, 0},
                {8, 0, 0, 2, 0},
                {16, 0, 0, 4, 0},
                {0, 1, 0, 0, 32},
                {0, 0, 1, 0, 1},
                {0, 0, 2, 0, 2},
                {0, 0, 4, 0, 4},
                {4, 0, 4, 1, 4},
                {6, 1, 4, 1, 52},
                {24, 1, 4, 6, 36},
                {31, 1, 7, 7, 63}},
               [](const int* in) { return b_fragment_cell(in[0], in[1], in[2], 8); });
  check_map<3>({{1, 0, 0, 4, 0},
                {2, 0, 0, 8, 0},
                {4, 0, 0, 0, 1},
                {8, 0, 0, 0, 2},
                {16, 0, 0, 0, 4},
                {0, 1, 0, 0, 8},
                {0, 2, 0, 16, 0},
                {0, 0, 1, 1, 0},
                {0, 0, 2, 2, 0},
                {11, 2, 1, 29, 2},
                {15, 1, 1, 13, 11},
                {30, 3, 0, 24, 15},
                {31, 3, 3, 31, 15}},
               [](const int* in) { return transposed_byte_cell(in[0], in[1], in[2]); });

  constexpr int row_of_lane[] = {0, 8,  0, 8,  1, 9,  1, 9,  2, 10, 2, 10, 3, 11, 3, 11,
                                 4, 12, 4, 12, 5, 13, 5, 13, 6, 14, 6, 14, 7, 15, 7, 15};
  constexpr int column_of_lane[] = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3,
                                    4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7};
  for (int selector = 0; selector < 4; ++selector) {
    for (int row = 0; row < 16; ++row) CHECK(row_of_lane[a_scale_lane(row, selector % 2)] == row);
    for (int column = 0; column < 8; ++column)
      CHECK(column_of_lane[b_scale_lane(column, selector)] == column);
  }
}

}  // namespace
}  // namespace kiln::sim
