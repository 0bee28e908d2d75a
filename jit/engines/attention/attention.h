// An attention group as its kernels see it.
#pragma once

#include "jit/engines/frame.h"
#include "jit/support/math.h"

namespace kiln {

// A head's size, or its bytes, as a tile holds it.
constexpr int padded(int size, int multiple) { return static_cast<int>(round_up(size, multiple)); }

struct Attention {
  explicit Attention(const Group& source);

  const Operand* input(AttentionOp::Input which) const {
    return group.operands[which] ? &*group.operands[which] : nullptr;
  }
  bool has(AttentionOp::Input which) const { return input(which) != nullptr; }

  // A stream is so many heads of one batch entry. Packed sequences share their streams.
  Expr streams(int heads_together) const;
  // Of one stream, for the queries or the keys.
  Expr tiles(const Expr& tokens, int tile_tokens) const;

  // Sees q, k, v or o as tokens by head size, for each batch entry (or page) and head.
  static Frame frame_of(const Operand& operand);

  const Group& group;
  const AttentionOp& op;
  int heads;
  int heads_per_key_head;
  int head_size;
  int value_size;
  int page_size = 0;  // 0: the keys are not paged
  Expr sequences;
  Expr queries;  // of each sequence, or of all if they are packed
  Expr keys;     // the same, at most
};

}  // namespace kiln
