// What the rules for attention's forward pass go by, and the knobs that they set alike.
#include "heuristics/attention_shape.h"

#include <algorithm>
#include <bit>

#include "jit/support/math.h"

namespace kiln {

AttentionShape::AttentionShape(const Contest& contest)
    : attention(contest.group), sequences(std::max<std::int64_t>(contest.typical(attention.sequences), 1)) {
  const auto per_sequence = [&](const Expr& length, AttentionOp::Input offsets) {
    return ceil_div(contest.typical(length), attention.has(offsets) ? sequences : 1);
  };
  queries = per_sequence(attention.queries, AttentionOp::cu_seqlens_q);
  keys = per_sequence(attention.keys, AttentionOp::cu_seqlens_kv);
  if (attention.op.window_left >= 0) keys = std::min(keys, attention.op.window_left + queries);
}

bool AttentionShape::tiles_are_equal() const {
  return attention.op.window_right < 0 && attention.op.window_left < 0 &&
         !attention.has(AttentionOp::cu_seqlens_q) && !attention.has(AttentionOp::seqlens_kv);
}

int AttentionShape::dividing_heads(std::int64_t most) const {
  auto divisor = static_cast<int>(std::clamp<std::int64_t>(most, 1, attention.heads_per_key_head));
  while (attention.heads_per_key_head % divisor != 0) --divisor;
  return divisor;
}

std::int64_t AttentionShape::tiles(const Choice& choice) const {
  const int pack = choice.knobs["pack"];
  return sequences * (attention.heads / pack) * ceil_div(queries, choice.knobs["m"] / pack);
}

int AttentionShape::section(const Choice& choice, const GpuProfile& gpu) const {
  const std::int64_t bytes =
      keys * (attention.head_size + attention.value_size) * dtype_bits(attention.op.operand_dtype) / 8;
  const std::uint64_t key_heads =
      std::max<std::int64_t>(gpu.l2_bytes / 3 / std::max<std::int64_t>(bytes, 1), 1);
  const std::uint64_t streams =
      std::bit_floor(key_heads) * attention.heads_per_key_head / choice.knobs["pack"];
  return static_cast<int>(std::min<std::uint64_t>(streams, all_streams));
}

}  // namespace kiln
