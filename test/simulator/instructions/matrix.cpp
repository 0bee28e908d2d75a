// ldmatrix, stmatrix, mma.sync and wgmma. Sums are in f32, rounded to nearest; tensor cores keep fewer bits.
//
// In every fragment, lane l has parts of the rows l / 4 and l / 4 + 8, and its place in them is l % 4.
#include <algorithm>
#include <cstdio>

#include "test/simulator/grid.h"
#include "test/simulator/instructions/matrix_operands.h"

namespace kiln::sim {
namespace {

constexpr int row_bytes = MatrixDescriptor::chunk_bytes;

// Lane 16 m + r gives the address of row r of matrix m, which fills two registers.
Action load_transposed_bytes(Decoder& decoder) {
  decoder.require({"sync", "aligned", "trans", "b8"});
  decoder.ignore({"x1", "x2"});
  return [address = decoder.address(1, decoder.space()), words = decoder.destinations()](Warp& warp,
                                                                                         Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    Lanes<const u8*> rows;
    for (int lane = 0; lane < 8 * std::ssize(words); ++lane)
      rows[lane] =
          warp.access_shared(warp.locate_shared(address, lane, row_bytes), row_bytes, warp.now(), false);
    for (int r = 0; r < std::ssize(words); ++r) {
      std::array<u8, sizeof(Lanes<u32>)> bytes;
      for (int i = 0; i < std::ssize(bytes); ++i) {
        const Cell cell = transposed_byte_cell(i / 4, r, i % 4);
        bytes[i] = rows[cell.row][cell.column];
      }
      warp.write(words[r], all_lanes, std::bit_cast<Lanes<u32>>(bytes));
    }
  };
}

// Lane 8 m + r gives the address of row r of matrix m, which is in register m.
Action move_matrices(Decoder& decoder) {
  if (decoder.name() == "ldmatrix" && decoder.take("m16n16")) return load_transposed_bytes(decoder);
  const bool stores = decoder.name() == "stmatrix", transposes = decoder.take("trans");
  decoder.require({"sync", "aligned", "m8n8", "b16"});
  decoder.ignore({"x1", "x2", "x4"});
  const Address address = decoder.address(stores ? 0 : 1, decoder.space());
  const std::vector<Register> matrices =
      stores ? decoder.sources(decoder.operand(1), type_named("b32")) : decoder.destinations();
  return [=](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    Lanes<u8*> rows;
    for (int lane = 0; lane < 8 * std::ssize(matrices); ++lane)
      rows[lane] =
          warp.access_shared(warp.locate_shared(address, lane, row_bytes), row_bytes, warp.now(), stores);
    for (int m = 0; m < std::ssize(matrices); ++m) {
      // In the order of the lanes, a register's halves are the matrix, row by row.
      auto elements = std::bit_cast<std::array<u16, 64>>(warp.read<u32>(matrices[m]));
      for (int i = 0; i < 64; ++i) {
        u8* place = transposes ? rows[8 * m + i % 8] + i / 8 * 2 : rows[8 * m + i / 8] + i % 8 * 2;
        stores ? std::memcpy(place, &elements[i], 2) : std::memcpy(&elements[i], place, 2);
      }
      if (!stores) warp.write(matrices[m], all_lanes, std::bit_cast<Lanes<u32>>(elements));
    }
  };
}

// A warp's 16 rows of D = A * B + C.
struct Mma {
  using Eight = float __attribute__((vector_size(32)));

  void set_b(int n, int k, float value) { b[n / 8][k][n % 8] = value; }

  void read_a(const Warp& warp, const std::vector<Register>& fragment, const Elements& elements) {
    read<a_fragment_cell>(warp, fragment, elements, [&](int row, int k, float x) { a[row][k] = x; });
  }
  void read_b(const Warp& warp, const std::vector<Register>& fragment, const Elements& elements) {
    read<b_fragment_cell>(warp, fragment, elements, [&](int n, int k, float x) { set_b(n, k, x); });
  }

  template <auto CellOf, class Set>
  static void read(const Warp& warp, const std::vector<Register>& fragment, const Elements& elements,
                   Set set) {
    const int count = elements.per_word();
    for (int r = 0; r < std::ssize(fragment); ++r) {
      const Lanes<u32> words = warp.read<u32>(fragment[r]);
      for (int lane = 0; lane < warp_size; ++lane) {
        for (int i = 0; i < count; ++i) {
          const Cell cell = CellOf(lane, r, i, count);
          set(cell.row, cell.column, elements.at(words[lane], i));
        }
      }
    }
  }

  // Each four registers have eight columns: two adjacent ones of the upper row, and then of the lower.
  void accumulate(Warp& warp, int size_k, const std::vector<Register>& d, const std::vector<Register>* c,
                  float sign = 1) const {
    for (std::size_t r = 0; r < d.size(); r += 2) {
      Eight sums[8] = {};
      for (int k = 0; k < size_k; ++k) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) sums[row] += a[r / 2 % 2 * 8 + row][k] * b[r / 4][k];
      }
      const auto flat = std::bit_cast<std::array<float, 64>>(sums);
      for (int column = 0; column < 2; ++column) {
        Lanes<float> result = c != nullptr ? warp.read<float>((*c)[r + column]) : Lanes<float>{};
        for (int lane = 0; lane < warp_size; ++lane) result[lane] += sign * flat[2 * lane + column];
        warp.write(d[r + column], all_lanes, result);
      }
    }
  }

  float a[16][most_k];
  Eight b[most_n / 8][most_k];
};

struct MatrixShape {
  int n = 0, k = 0;
};

// "m16n8k16", after its `prefix` "m16n".
MatrixShape take_shape(Decoder& decoder, std::string_view prefix) {
  MatrixShape shape;
  if (std::sscanf(std::string(decoder.take_prefixed(prefix)).c_str(), "%dk%d", &shape.n, &shape.k) != 2 ||
      shape.n > most_n || shape.k > most_k) {
    decoder.unknown();
  }
  return shape;
}

// e2m1 is known only packed two to a byte, which makes K 64.
Elements take_elements(Decoder& decoder, const MatrixShape& shape) {
  const Type type = decoder.type();
  if (!type.is_float() || type.bits > 32 || (type.bits < 8 && shape.k != most_k)) decoder.unknown();
  return Elements(type);
}

// The operands "sa, {byte, thread}, sb, {byte, thread}" of a block-scaled mma.sync.
class WarpScales {
 public:
  WarpScales(Decoder& decoder, int size_k) : size_k_(size_k) {
    const int kind = decoder.take_one_of({"kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"});
    if (kind < 0 || kind != decoder.take_one_of({"scale_vec::1X", "scale_vec::2X", "scale_vec::4X"}))
      decoder.unknown();
    blocks_ = 1 << kind;
    decoder.require({blocks_ == 4 ? "ue4m3" : "ue8m0"});
    for (std::size_t side = 0; side < 2; ++side) {
      words_[side] = decoder.source(4 + 2 * side);
      selectors_[side] = decoder.sources(decoder.operand(5 + 2 * side), type_named("u16"));
    }
  }

  void apply(const Warp& warp, Mma& mma) const {
    each_scale(warp, 0, [&](int row, int k, float scale) { mma.a[row][k] *= scale; });
    each_scale(warp, 1, [&](int n, int k, float scale) { mma.b[0][k][n] *= scale; });
  }

 private:
  template <class Visit>
  void each_scale(const Warp& warp, int side, Visit visit) const {
    const int byte = static_cast<u16>(warp.get_uniform(selectors_[side].at(0), all_lanes));
    const int thread = static_cast<u16>(warp.get_uniform(selectors_[side].at(1), all_lanes));
    if (byte % blocks_ != 0 || byte > 3 || thread > (side == 0 ? 1 : 3))
      fault("{{{}, {}}} selects no scales", byte, thread);
    const int block = size_k_ / blocks_;
    for (int outer = 0; outer < (side == 0 ? 16 : 8); ++outer) {
      const u32 word = warp.get(words_[side], (side == 0 ? a_scale_lane : b_scale_lane)(outer, thread));
      for (int first = 0; first < size_k_; first += block) {
        const float scale = block_scale(word, byte + first / block, blocks_ != 4);
        for (int k = first; k < first + block; ++k) visit(outer, k, scale);
      }
    }
  }

  int size_k_, blocks_;
  Register words_[2];
  std::vector<Register> selectors_[2];
};

Action multiply_in_warp(Decoder& decoder) {
  decoder.require({"sync", "aligned", "row", "col", "f32", "f32"});
  const MatrixShape shape = take_shape(decoder, "m16n");
  const Elements a_elements = take_elements(decoder, shape), b_elements = take_elements(decoder, shape);
  std::optional<WarpScales> scales;
  if (decoder.take("block_scale")) scales.emplace(decoder, shape.k);
  const Type word = type_named("b32");
  return [=, a = decoder.sources(decoder.operand(1), word), b = decoder.sources(decoder.operand(2), word),
          c = decoder.sources(decoder.operand(3), word), d = decoder.destinations()](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    Mma mma;
    mma.read_a(warp, a, a_elements);
    mma.read_b(warp, b, b_elements);
    if (scales) scales->apply(warp, mma);
    mma.accumulate(warp, shape.k, d, &c);
  };
}

// wgmma.mma_async d, a, b, accumulate, sign of a, sign of b, transpose a, transpose b. Each warp of the
// warpgroup computes its own 16 rows.
Action multiply_in_warpgroup(Decoder& decoder) {
  decoder.require({"f32"});
  const MatrixShape shape = take_shape(decoder, "m64n");
  const Elements a_elements = take_elements(decoder, shape), b_elements = take_elements(decoder, shape);
  const bool a_in_registers = decoder.operand(1).kind == Operand::group,
             can_transpose = decoder.operand_count() > 6;
  const bool transposes_a = can_transpose && !a_in_registers && decoder.immediate(6) != 0;
  const bool transposes_b = can_transpose && decoder.immediate(decoder.operand_count() - 1) != 0;
  const auto sign = static_cast<float>(decoder.immediate(4) * decoder.immediate(5));
  return [=, a = decoder.sources(decoder.operand(1), type_named("b64")), b = decoder.source(2, "b64"),
          accumulates = decoder.source(3), d = decoder.destinations()](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    if (!warp.has_fenced_wgmma) fault("no wgmma.fence comes before the warp's first wgmma");
    const Epoch epoch = warp.wgmmas.issue();
    const auto fetch = [&](u32 address) {
      return warp.access_shared({warp.block, address}, row_bytes, epoch, false, true);
    };
    Mma mma;
    if (a_in_registers) {
      mma.read_a(warp, a, a_elements);
    } else {
      read_shared_operand(warp.get_uniform(a[0], lanes), warp.index % 4 * 16, 16, a_elements, transposes_a,
                          fetch, [&](int row, int k, float x) { mma.a[row][k] = x; });
    }
    read_shared_operand(warp.get_uniform(b, lanes), 0, shape.n, b_elements, transposes_b, fetch,
                        [&](int n, int k, float x) { mma.set_b(n, k, x); });
    mma.accumulate(warp, shape.k, d, (warp.ballot(accumulates) & 1) != 0 ? &d : nullptr, sign);
    for (const Register& accumulator : d) warp.expect_accumulator(accumulator, epoch);
  };
}

// A wgmma is one operation of four warps, so it is complete for one of them only when it is for all.
void wait_for_warpgroup(Warp& warp, u32 groups) {
  const auto first = warp.block.warps.begin() + warp.index / 4 * 4;
  if (warp.block.warps.end() - first < 4) fault("the block ends within its warpgroup");
  if (std::any_of(first, first + 4, [&](const Warp& other) { return other.wgmmas.committed() < groups; }))
    return warp.stall([] { return std::string("the wgmma of the rest of its warpgroup"); });
  std::for_each(first, first + 4, [&](const Warp& other) {
    warp.clock.advance({other.wgmmas.last_issue().actor, groups});
  });
}

Action order_wgmmas(Decoder& decoder) {
  enum Kind { fence, commit, wait };
  const int kind = decoder.take_one_of({"fence", "commit_group", "wait_group"});
  if (kind < 0) decoder.unknown();
  return [=, pending = kind == wait ? decoder.immediate(0) : 0](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    if (kind == fence) warp.has_fenced_wgmma = true;
    if (kind == wait) wait_for_warpgroup(warp, std::max<i64>(warp.wgmmas.committed() - pending, 0));
    if (kind != commit) return;
    warp.wgmmas.commit(lanes);
    ++warp.grid.progress;
  };
}

}  // namespace

bool decode_matrix(Decoder& decoder) {
  if (decoder.name() != "wgmma") {
    static constexpr Decoder::Maker makers[] = {
        {"ldmatrix", move_matrices}, {"stmatrix", move_matrices}, {"mma", multiply_in_warp}};
    return decoder.emit_from(makers);
  }
  decoder.require({"sync", "aligned"});
  if (decoder.take("mma_async")) {
    decoder.emit(multiply_in_warpgroup(decoder)).accumulators = Instruction::Accumulators::chained;
  } else {
    decoder.emit(order_wgmmas(decoder));
  }
  return true;
}

}  // namespace kiln::sim
