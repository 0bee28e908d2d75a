// Turns sdpa and sdpa_backward into tasks.
#include "jit/reference/attention.h"

#include <algorithm>
#include <map>
#include <vector>

#include "reference/attention_backward.cuh"
#include "reference/contents.cuh"

namespace kiln::reference {
namespace {

int most_repeats(const std::vector<int>& pages) {
  std::map<int, int> uses;
  int most = 1;
  for (const int page : pages) most = std::max(most, ++uses[page]);
  return most;
}

// The queries or the keys.
using Side = int Sequence::*;

// Whether a packed result has rows outside every sequence.
bool has_spare_rows(const Array& result, std::span<const Sequence> sequences, Side side) {
  i64 rows = 0;
  for (const Sequence& sequence : sequences) rows += sequence.*side;
  return result.rank == 3 && rows < result.shape[0];
}

// An element that no task then writes may hold anything: its error bound is a NaN.
void leave_open(Processor& processor, const Array& result) {
  processor.fill(result.data, poison_byte, result.count() * sizeof(Bounded));
}

// What both passes know of the scores, over tiles of one side of each sequence.
struct TiledScores {
  TiledScores(Processor& processor, const AttentionOp& op, std::span<const Tensor> inputs,
              std::span<const Sequence> sequences, Side side) {
    std::vector<RowTile> tiles;
    for (const Sequence& sequence : sequences) {
      for (int row = 0; row < sequence.*side; row += tile_size) tiles.push_back({sequence, row});
    }
    tile_memory = processor.copy_of<RowTile>(tiles);
    task = {.q = with_batch(inputs[AttentionOp::q], 4),
            .k = with_batch(inputs[AttentionOp::k], 4),
            .v = with_batch(inputs[AttentionOp::v], 4),
            .page_table = inputs[AttentionOp::page_table],
            .sinks = inputs[AttentionOp::sinks],
            .q_scale = inputs[AttentionOp::q_scale],
            .k_scale = inputs[AttentionOp::k_scale],
            .v_scale = inputs[AttentionOp::v_scale],
            .tiles = reinterpret_cast<const RowTile*>(tile_memory.get()),
            .tile_count = std::ssize(tiles),
            .operands = format_of(op.operand_dtype),
            .window_left = op.window_left,
            .window_right = op.window_right,
            .bottom_right = op.bottom_right,
            .lse_base2 = op.lse_base2,
            .scale = op.scale,
            .softcap = op.softcap};
  }

  Memory tile_memory;
  Attention task;  // without its results
};

}  // namespace

Tensor compute_attention(Processor& processor, const AttentionOp& op, DType weights,
                         const AttentionSequences& sequences, std::span<const Tensor> inputs,
                         std::span<const Array> outputs) {
  std::vector<Sequence> in_use = sequences.in_use();
  if (sequences.has(AttentionOp::page_table)) {
    const std::vector<std::vector<int>> pages = sequences.pages(in_use);
    for (Sequence& sequence : in_use) sequence.repeats = most_repeats(pages[sequence.batch]);
  }
  const Array &o = outputs[AttentionOp::o], &lse = outputs[AttentionOp::lse];
  Tensor probabilities = allocate(processor, bounded_format, extents_of(lse));
  if (has_spare_rows(o, in_use, &Sequence::queries)) {
    leave_open(processor, o);
    leave_open(processor, lse);
    processor.fill(probabilities.data, 0, probabilities.count() * sizeof(Bounded));
  }

  TiledScores scores(processor, op, inputs, in_use, &Sequence::queries);
  Attention& task = scores.task;
  task.o = with_batch(o, 4);
  task.lse = with_batch(lse, 3);
  task.largest_probability = with_batch(probabilities, 3);
  task.weights = format_of(weights);
  processor.run(task, task.blocks());
  return probabilities;
}

void compute_gradients(Processor& processor, const AttentionOp& op, const AttentionSequences& sequences,
                       std::span<const Tensor> inputs, std::span<const Array> outputs) {
  using Backward = AttentionBackwardOp;
  const Array d_o = with_batch(inputs[Backward::d_o], 4);
  const Tensor row_dot = allocate(processor, bounded_format, extents_of(inputs[Backward::lse]));
  const Tensor natural_lse = allocate(processor, bounded_format, extents_of(row_dot));
  const GradientRows rows{.o = permute(with_batch(inputs[Backward::o], 4), {0, 2, 1, 3}),
                          .d_o = permute(d_o, {0, 2, 1, 3}),
                          .lse = inputs[Backward::lse],
                          .row_dot = with_batch(row_dot, 3),
                          .natural_lse = with_batch(natural_lse, 3),
                          .lse_base2 = op.lse_base2};
  processor.run(rows, row_dot.count());

  const std::vector<Sequence> in_use = sequences.in_use();
  const Memory sequence_memory = processor.copy_of<Sequence>(in_use);
  processor.run(
      SinkGradient{inputs[AttentionOp::sinks], rows.row_dot, rows.natural_lse, outputs[Backward::dsinks],
                   reinterpret_cast<const Sequence*>(sequence_memory.get()), std::ssize(in_use)},
      outputs[Backward::dsinks].count());

  for (const auto kind : {AttentionGradient::dq, AttentionGradient::dk, AttentionGradient::dv}) {
    const Side side = kind == AttentionGradient::dq ? &Sequence::queries : &Sequence::keys;
    if (has_spare_rows(outputs[kind], in_use, side)) leave_open(processor, outputs[kind]);
    const TiledScores scores(processor, op, inputs, in_use, side);
    const AttentionGradient task{kind,         scores.task,      d_o,
                                 rows.row_dot, rows.natural_lse, with_batch(outputs[kind], 4)};
    processor.run(task, task.blocks());
  }
}

}  // namespace kiln::reference
