// An attention group as its kernels see it.
#include "jit/engines/attention/attention.h"

namespace kiln {
namespace {

// Validation has made sure that heads, head sizes and pages are fixed.
int fixed(const Operand& operand, int axis) {
  return static_cast<int>(operand.shape.end()[axis].as_constant().value());
}

const AttentionOp& forward_of(const Op& op) {
  const auto* backward = std::get_if<AttentionBackwardOp>(&op);
  return backward != nullptr ? backward->forward : std::get<AttentionOp>(op);
}

}  // namespace

Attention::Attention(const Group& source) : group(source), op(forward_of(source.anchor->op)) {
  const Operand& q = *input(AttentionOp::q);
  const Operand& k = *input(AttentionOp::k);
  heads = fixed(q, -2);
  heads_per_key_head = heads / fixed(k, -2);
  head_size = fixed(q, -1);
  value_size = fixed(*input(AttentionOp::v), -1);
  sequences =
      has(AttentionOp::cu_seqlens_q) ? max(input(AttentionOp::cu_seqlens_q)->shape[0] + -1, 0) : q.shape[0];
  queries = q.shape.end()[-3];
  keys = k.shape.end()[-3];
  if (has(AttentionOp::page_table)) {
    page_size = fixed(k, -3);
    // An empty pool holds no key, whatever the table says.
    keys = input(AttentionOp::page_table)->shape[1] * page_size * min(k.shape[0], 1);
  }
}

Expr Attention::streams(int heads_together) const {
  // With no sequence there is nothing to do.
  return (has(AttentionOp::cu_seqlens_q) ? min(sequences, 1) : sequences) * (heads / heads_together);
}

Expr Attention::tiles(const Expr& tokens, int tile_tokens) const {
  const Expr full = ceil_div(tokens, tile_tokens);
  // Each packed sequence may end within a tile.
  return has(AttentionOp::cu_seqlens_q) ? (full + sequences) * min(tokens, 1) : full;
}

Frame Attention::frame_of(const Operand& operand) {
  const Shape& shape = operand.shape;
  return {{shape.size() == 4 ? Axis{-4, shape[0]} : Axis{}, {-2, shape.end()[-2]}},
          {-3, shape.end()[-3]},
          {-1, shape.back()}};
}

}  // namespace kiln
