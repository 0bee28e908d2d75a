// The ranking rule for attention.
#include <algorithm>
#include <bit>

#include "heuristics/family.h"
#include "jit/engines/attention/attention.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

struct Tile {
  int m;
  int n;
  bool q_registers;
  int q_stages;
};

// Best first. The first that fits a head size is the one measured for it.
constexpr Tile prefill_tiles[] = {{192, 128, false, 2}, {128, 128, true, 1}, {128, 128, false, 1},
                                  {128, 96, false, 1},  {128, 80, false, 1}, {128, 64, false, 1},
                                  {128, 32, false, 1}};

// The most heads, of those that share a key head, that fit `rows`.
int widest_pack(int sharing, int rows) {
  int pack = std::min(sharing, rows);
  while (sharing % pack != 0) --pack;
  return pack;
}

class AttentionRule {
 public:
  explicit AttentionRule(Contest& contest) : contest_(contest), attention_(contest.group) {
    const auto per_sequence = [&](const Expr& length, AttentionOp::Input offsets) {
      return ceil_div(contest.typical(length), attention_.has(offsets) ? sequences_ : 1);
    };
    sequences_ = std::max<std::int64_t>(contest.typical(attention_.sequences), 1);
    queries_ = per_sequence(attention_.queries, AttentionOp::cu_seqlens_q);
    keys_ = per_sequence(attention_.keys, AttentionOp::cu_seqlens_kv);
    if (attention_.op.window_left >= 0) keys_ = std::min(keys_, attention_.op.window_left + queries_);
  }

  void rank() {
    const bool has_few_rows = queries_ * attention_.heads_per_key_head <= 64 || queries_ == 1;
    if (has_few_rows) offer_decode();
    offer_prefill();
    if (!has_few_rows) offer_decode();
  }

 private:
  std::int64_t tiles(const Choice& choice) const {
    const int pack = choice.knobs["pack"];
    return sequences_ * (attention_.heads / pack) * ceil_div(queries_, choice.knobs["m"] / pack);
  }

  // Splits the keys until the blocks fill the GPU, where that is allowed.
  void offer_split(Choice choice, int slots) {
    const std::int64_t parts = std::min(slots / std::max<std::int64_t>(tiles(choice), 1), keys_ / 256);
    Choice split = choice;
    split.knobs.set("split", static_cast<int>(std::clamp<std::int64_t>(parts, 1, 128)));
    contest_.offer(split);
    contest_.offer(choice);
  }

  void offer_decode() {
    for (const int stages : {6, 4, 3, 2}) {
      Choice choice(engines::hopper_attention, {{"m", 64},
                                                {"n", 64},
                                                {"stages", stages},
                                                {"section", 1 << 20},
                                                {"once", 1},
                                                {"pack", widest_pack(attention_.heads_per_key_head, 64)}});
      if (contest_.fits(choice)) return offer_split(choice, contest_.gpu.sm_count);
    }
  }

  void offer_prefill() {
    for (const Tile& tile : prefill_tiles) {
      Choice choice(engines::hopper_attention, {{"m", tile.m},
                                                {"n", tile.n},
                                                {"q_registers", tile.q_registers ? 1 : 0},
                                                {"q_stages", tile.q_stages}});
      if (!contest_.fits(choice) || (tile.m == 192 && attention_.value_size > 64)) continue;
      const AttentionOp& op = attention_.op;
      const bool is_even = op.window_right < 0 && op.window_left < 0 &&
                           !attention_.has(AttentionOp::cu_seqlens_q) &&
                           !attention_.has(AttentionOp::seqlens_kv);
      const std::int64_t bytes =
          keys_ * (attention_.head_size + attention_.value_size) * dtype_bits(op.operand_dtype) / 8;
      const std::int64_t key_heads =
          std::max<std::int64_t>(contest_.gpu.l2_bytes / 3 / std::max<std::int64_t>(bytes, 1), 1);
      const auto section = std::min<std::uint64_t>(
          std::bit_floor<std::uint64_t>(key_heads) * attention_.heads_per_key_head / choice.knobs["pack"],
          1 << 20);
      choice.knobs.set("section", is_even ? 1 : static_cast<int>(section));
      choice.knobs.set("schedule", is_even ? 1 : tiles(choice) > 2 * contest_.gpu.sm_count ? 2 : 0);
      return offer_split(choice, contest_.gpu.sm_count);
    }
  }

  Contest& contest_;
  Attention attention_;
  std::int64_t sequences_;
  std::int64_t queries_;  // of a typical sequence
  std::int64_t keys_;
};

}  // namespace

void rank_attention(Contest& contest) {
  if (contest.admits(engines::hopper_attention)) AttentionRule(contest).rank();
}

}  // namespace kiln
