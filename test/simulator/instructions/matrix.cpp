// ldmatrix, stmatrix, mma.sync and wgmma. Sums are in f32, rounded to nearest; tensor cores keep fewer bits.
//
// In every fragment, lane l has parts of the rows l / 4 and l / 4 + 8, and its place in them is l % 4.
#include <algorithm>
#include <cstdio>

#include "test/simulator/grid.h"
#include "test/simulator/tensor_map.h"

namespace kiln::sim {
namespace {

constexpr int most_k = 64, most_n = 256, row_bytes = 16;

void require_whole_warp(Mask lanes) {
  if (lanes != all_lanes) fault("only the lanes {:#010x} execute an instruction of the whole warp", lanes);
}

// Lane 8 m + r gives the address of row r of matrix m, which is in register m.
Action move_matrices(Decoder& decoder) {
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

// The elements of one type that an operand is packed from.
class Elements {
 public:
  explicit Elements(const Type& type)
      : bits_(type.bits), values_(type.bits <= 16 ? type.values() : nullptr) {}

  int per_word() const { return 32 / bits_; }
  int bytes() const { return bits_ / 8; }
  // Tensor cores ignore the low 13 bits of a tf32.
  float at(u32 word, int index) const {
    return values_ != nullptr ? values_[word >> index * bits_ & ((1U << bits_) - 1)]
                              : std::bit_cast<float>(word >> 13 << 13);
  }

 private:
  int bits_;
  const float* values_;
};

// A warp's 16 rows of D = A * B + C.
struct Mma {
  using Eight = float __attribute__((vector_size(32)));

  void set_b(int n, int k, float value) { b[n / 8][k][n % 8] = value; }

  // Register r has the rows' lower half if r is odd, and the second part of K if r is 2 or 3.
  void read_a(const Warp& warp, const std::vector<Register>& fragment, const Elements& elements) {
    const int count = elements.per_word();
    for (int r = 0; r < std::ssize(fragment); ++r) {
      const Lanes<u32> words = warp.read<u32>(fragment[r]);
      for (int lane = 0; lane < warp_size; ++lane) {
        for (int i = 0; i < count; ++i)
          a[lane / 4 + r % 2 * 8][(r / 2 * 4 + lane % 4) * count + i] = elements.at(words[lane], i);
      }
    }
  }

  // Lane l has column l / 4.
  void read_b(const Warp& warp, const std::vector<Register>& fragment, const Elements& elements) {
    const int count = elements.per_word();
    for (int r = 0; r < std::ssize(fragment); ++r) {
      const Lanes<u32> words = warp.read<u32>(fragment[r]);
      for (int lane = 0; lane < warp_size; ++lane) {
        for (int i = 0; i < count; ++i)
          set_b(lane / 4, (r * 4 + lane % 4) * count + i, elements.at(words[lane], i));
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

Elements take_elements(Decoder& decoder) {
  const Type type = decoder.type();
  if (!type.is_float() || type.bits > 32 || type.bits < 8) decoder.unknown();
  return Elements(type);
}

Action multiply_in_warp(Decoder& decoder) {
  decoder.require({"sync", "aligned", "row", "col", "f32", "f32"});
  const MatrixShape shape = take_shape(decoder, "m16n");
  const Elements a_elements = take_elements(decoder), b_elements = take_elements(decoder);
  const Type word = type_named("b32");
  return [=, a = decoder.sources(decoder.operand(1), word), b = decoder.sources(decoder.operand(2), word),
          c = decoder.sources(decoder.operand(3), word), d = decoder.destinations()](Warp& warp, Mask lanes) {
    if (!warp.converge()) return;
    require_whole_warp(lanes);
    Mma mma;
    mma.read_a(warp, a, a_elements);
    mma.read_b(warp, b, b_elements);
    mma.accumulate(warp, shape.k, d, &c);
  };
}

// An operand of wgmma in shared memory, by the ISA's canonical layouts.
class MatrixDescriptor {
 public:
  explicit MatrixDescriptor(u64 bits)
      : start_(field(bits)),
        leading_(field(bits >> 16)),
        stride_(field(bits >> 32)),
        span_(std::array{16, 128, 64, 32}[bits >> 62]) {
    if ((bits >> 49 & 7) != 0) fault("the simulator does not know a matrix descriptor's base offset");
  }

  // Calls set(row, k, value) for the 32 bytes of K of `rows` rows from `first`. A row is one of M or of N.
  template <class Set>
  void read(Warp& warp, Epoch epoch, int first, int rows, const Elements& elements, bool is_transposed,
            Set set) const {
    const int per_word = elements.per_word(), per_chunk = 4 * per_word;
    const auto each_in_chunk = [&](u32 offset, auto visit) {
      const SharedPlace place{warp.block, swizzle(start_ + offset, span_)};
      u32 words[4];
      std::memcpy(words, warp.access_shared(place, row_bytes, epoch, false, true), row_bytes);
      for (int word = 0, i = 0; word < 4; ++word) {
        for (int part = 0; part < per_word; ++part) visit(i++, elements.at(words[word], part));
      }
    };
    for (int row = 0; row < rows; row += is_transposed ? per_chunk : 1) {
      if (is_transposed) {
        for (int k = 0; k < 2 * per_chunk; ++k)
          each_in_chunk(mn_major((first + row) * elements.bytes(), k),
                        [&](int i, float x) { set(row + i, k, x); });
      } else {
        for (int half = 0; half < 2; ++half)
          each_in_chunk(k_major(first + row, half),
                        [&](int i, float x) { set(row, half * per_chunk + i, x); });
      }
    }
  }

 private:
  static u32 field(u64 bits) { return low_bits(bits, 14) << 4; }

  u32 k_major(u32 row, u32 chunk) const {
    return row / 8 * stride_ + row % 8 * span_ + chunk * (span_ == row_bytes ? leading_ : row_bytes);
  }

  u32 mn_major(u32 byte, u32 k) const {
    const auto [along_mn, along_k] =
        span_ == row_bytes ? std::pair(stride_, leading_) : std::pair(leading_, stride_);
    return byte / span_ * along_mn + byte % span_ + k / 8 * along_k + k % 8 * span_;
  }

  u32 start_, leading_, stride_, span_;
};

// wgmma.mma_async d, a, b, accumulate, sign of a, sign of b, transpose a, transpose b. Each warp of the
// warpgroup computes its own 16 rows.
Action multiply_in_warpgroup(Decoder& decoder) {
  decoder.require({"f32"});
  const MatrixShape shape = take_shape(decoder, "m64n");
  const Elements a_elements = take_elements(decoder), b_elements = take_elements(decoder);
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
    Mma mma;
    if (a_in_registers) {
      mma.read_a(warp, a, a_elements);
    } else {
      MatrixDescriptor(warp.get_uniform(a[0], lanes))
          .read(warp, epoch, warp.index % 4 * 16, 16, a_elements, transposes_a,
                [&](int row, int k, float x) { mma.a[row][k] = x; });
    }
    MatrixDescriptor(warp.get_uniform(b, lanes))
        .read(warp, epoch, 0, shape.n, b_elements, transposes_b,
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
