// Chooses the width and the order in which an epilogue's outputs are stored, and derives the rest.
#include "jit/engines/gemm/store_epilogue.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "jit/engines/gemm/gemm.h"
#include "jit/support/format.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

constexpr int widest_block = 128;

std::int64_t block_rows(const Quantization& one, const Frame& frame) {
  return one.block_along(frame.row.index);
}

// The longest block of any quantisation along an axis.
int longest_block(const FusionGroup& fusion, const Axis& axis) {
  std::int64_t longest = 1;
  for (const Quantization& one : fusion.quantizations)
    longest = std::max(longest, one.block_along(axis.index));
  return static_cast<int>(longest);
}

// A subtile holds whole blocks of a row, and gives each lane a column of its own.
int least_columns(const FusionGroup& fusion, const Frame& frame) {
  return std::max(longest_block(fusion, frame.column), longest_block(fusion, frame.row) > 1 ? 32 : 16);
}

// A subtile fills one swizzle, or is narrower where each element takes more registers. Quantising a plain
// GEMM by row and by column took 4% less time on an H100 at 128 columns than at 64; after SwiGLU they were
// level.
int wanted_columns(const FusionGroup& fusion) {
  const std::size_t tensors = fusion.stores.size() + fusion.loads.size();
  if (tensors > 3) return 16;
  if (tensors > 2 || fusion.stores.size() > 1) return 32;
  if (tensors == 0 && fusion.epilogue.empty() && fusion.reductions.empty()) return 128;
  return fusion.stores.empty() ? 64 : box_columns(fusion.stores[0].operand, 64);
}

// The outputs that TMA can store.
std::vector<Operand> boxed_outputs(const FusionGroup& fusion, const Frame& frame) {
  std::vector<Operand> outputs;
  for (const Placement& store : fusion.stores) {
    if (tma_can_store(store.operand, frame.column)) outputs.push_back(store.operand);
  }
  for (const Quantization& one : fusion.quantizations) {
    if (tma_can_store(one.data, is_transposed(one.data, frame) ? frame.row : frame.column))
      outputs.push_back(one.data);
  }
  return outputs;
}

int buffer_bytes(const FusionGroup& fusion, const Frame& frame, int columns) {
  int row_bytes = 16;
  for (const Operand& output : boxed_outputs(fusion, frame))
    row_bytes = std::max(row_bytes, box_columns(output, columns) * output.element_bytes());
  return 16 * row_bytes;
}

}  // namespace

bool can_quantize(const FusionGroup& fusion, const Quantization& one) {
  const Gemm gemm(fusion);
  const Frame& frame = gemm.frame;
  const auto is_within = [&](const Axis& axis, int least, int most) {
    const std::int64_t block = one.block_along(axis.index);
    return block >= least && block <= most && std::has_single_bit<std::uint64_t>(block);
  };
  if (!std::all_of(frame.batch.begin(), frame.batch.end(),
                   [&](const Axis& axis) { return is_within(axis, 1, 1); }))
    return false;
  // A group's tiles start at any row, and neither blocks nor TMA's rows do.
  if (gemm.has_grouped_rows() && (!is_within(frame.row, 1, 1) || is_transposed(one.data, frame)))
    return false;
  if (is_within(frame.row, 1, 1)) return is_within(frame.column, 8, widest_block);
  // The warps have room to exchange the maxima of one.
  const bool is_first = std::all_of(fusion.quantizations.data(), &one, [&](const Quantization& before) {
    return block_rows(before, frame) == 1;
  });
  return is_within(frame.column, 1, 1) && is_within(frame.row, 16, widest_block) && is_first;
}

int StoreEpilogue::usual_subtile(const FusionGroup& fusion, int span) {
  return std::max(std::gcd(span, wanted_columns(fusion)), least_columns(fusion, Gemm(fusion).frame));
}

int StoreEpilogue::usual_buffers(const FusionGroup& fusion, int subtile_n) {
  const Frame frame = Gemm(fusion).frame;
  // Beside four stages of the largest tile, a warp has 4 KiB.
  const bool is_tight = longest_block(fusion, frame.row) > 1 && buffer_bytes(fusion, frame, subtile_n) > 1024;
  return boxed_outputs(fusion, frame).empty() ? 0 : is_tight ? 1 : 2;
}

bool StoreEpilogue::can_defer(const FusionGroup& fusion, const StoreSettings& knobs) {
  return knobs.store_buffers > 0 && knobs.subtile_n <= 64 && fusion.quantizations.empty() &&
         fusion.stores.size() == 1 && fusion.stores[0].operand.element_bytes() == 2;
}

StoreEpilogue::StoreEpilogue(const FusionGroup& fusion, const StoreSettings& knobs)
    : fusion_(fusion),
      frame_(Gemm(fusion).frame),
      buffers_(knobs.store_buffers),
      columns_(knobs.subtile_n),
      deferred_stores_(knobs.deferred_stores),
      buffer_bytes_(buffer_bytes(fusion, frame_, columns_)),
      stores_rows_first_(knobs.store_order != 0) {}

std::vector<Quantization> StoreEpilogue::quantizations() const {
  std::vector<Quantization> ordered = fusion_.quantizations;
  std::stable_partition(ordered.begin(), ordered.end(), [&](const Quantization& one) {
    return (block_rows(one, frame_) == 1) == stores_rows_first_;
  });
  return ordered;
}

// Three floats for each column. The next warp's buffers must start where a swizzle does.
int StoreEpilogue::exchange_bytes() const {
  if (longest_block(fusion_, frame_.row) == 1) return 0;
  return static_cast<int>(round_up(3 * 4 * columns(), 1024));
}

Unsupported StoreEpilogue::misfit(int rows, int span) const {
  if (buffers_ > 0 && boxed_outputs(fusion_, frame_).empty())
    return "TMA stores need an output that is contiguous along n and aligned to 16 bytes; use buffers=0";
  const int least = least_columns(fusion_, frame_);
  if (!std::has_single_bit<unsigned>(columns()) || columns() < least)
    return fmt::format("this epilogue's subtile (the knob drain) must be a power of two from {} up", least);
  if (span % columns() != 0)
    return fmt::format("a tile has {} columns of the result, which is no multiple of the subtile, {}", span,
                       columns());
  if (longest_block(fusion_, frame_.row) > rows)
    return fmt::format("a block of {} rows is taller than the {} that are stored together",
                       longest_block(fusion_, frame_.row), rows);
  return std::nullopt;
}

void StoreEpilogue::declare(KernelBuilder& kernel) const {
  kernel.constant("subtile_n", columns());
  kernel.constant("deferred_stores", deferred_stores_);
  kernel.constant("store_buffers", buffers_);
  kernel.constant("buffer_bytes", buffer_bytes_);
  kernel.constant("warp_staging", warp_bytes());
  FusionGroup ordered = fusion_;
  ordered.quantizations = quantizations();
  render_epilogue(kernel, ordered, frame_, buffers_ > 0 ? columns_ : 0);
}

}  // namespace kiln
