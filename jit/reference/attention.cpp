// Turns sdpa_backward into tasks.
#include "jit/reference/attention_backward.h"

#include <vector>

#include "reference/attention_backward.cuh"
#include "reference/contents.cuh"

namespace kiln::reference {

void compute_gradients(Processor& processor, const AttentionOp& op, std::span<const Sequence> sequences,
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

  const Memory sequence_memory = processor.copy_of<Sequence>(sequences);
  processor.run(
      SinkGradient{inputs[AttentionOp::sinks], rows.row_dot, rows.natural_lse, outputs[Backward::dsinks],
                   reinterpret_cast<const Sequence*>(sequence_memory.get()), std::ssize(sequences)},
      outputs[Backward::dsinks].count());

  for (const auto kind : {AttentionGradient::dq, AttentionGradient::dk, AttentionGradient::dv}) {
    const Array& result = outputs[kind];
    // Packed rows outside every sequence may hold anything: their error bound is a NaN.
    processor.fill(result.data, poison_byte, result.count() * sizeof(Bounded));
    std::vector<QueryTile> tiles;
    for (const Sequence& sequence : sequences) {
      const int count = kind == AttentionGradient::dq ? sequence.queries : sequence.keys;
      for (int row = 0; row < count; row += tile_size) tiles.push_back({sequence, row});
    }
    const Memory tile_memory = processor.copy_of<QueryTile>(tiles);
    const Attention forward{.q = with_batch(inputs[AttentionOp::q], 4),
                            .k = with_batch(inputs[AttentionOp::k], 4),
                            .v = with_batch(inputs[AttentionOp::v], 4),
                            .tiles = reinterpret_cast<const QueryTile*>(tile_memory.get()),
                            .tile_count = std::ssize(tiles),
                            .operands = format_of(op.operand_dtype),
                            .window_left = op.window_left,
                            .window_right = op.window_right,
                            .bottom_right = op.bottom_right,
                            .scale = op.scale,
                            .softcap = op.softcap};
    const AttentionGradient task{kind, forward, d_o, rows.row_dot, rows.natural_lse, with_batch(result, 4)};
    processor.run(task, task.blocks());
  }
}

}  // namespace kiln::reference
