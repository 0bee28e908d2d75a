// The ranking rule for attention. Its tiles and thresholds were measured on an H100, in bf16 and e4m3.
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
  int stages;
  int q_stages;
};

// In each list, the first that fits a head size is the fastest for it. A third warpgroup keeps the tensor
// cores busier, but its taller tile wastes more at the diagonal and at the end of a sequence.
constexpr Tile tall_tiles[] = {{192, 128, 2, 2}, {192, 96, 3, 1}, {192, 64, 4, 1}, {192, 64, 3, 1}};
constexpr Tile tall_fp8_tiles[] = {{192, 128, 2, 2}, {192, 96, 3, 1}, {192, 80, 4, 1}};
constexpr Tile square_tiles[] = {{128, 128, 2, 2}, {128, 128, 2, 1}, {128, 96, 2, 1}, {128, 64, 2, 1}};
// More loads in flight than two stages make memory slower, most of all over pages.
constexpr Tile decode_tiles[] = {{64, 128, 2, 1}, {64, 64, 2, 1}};

constexpr int all_streams = 1 << 20;

// The most heads, of those that share a key head, that fit `rows`.
int widest_pack(int sharing, int rows) {
  int pack = std::min(sharing, rows);
  while (sharing % pack != 0) --pack;
  return pack;
}

class AttentionRule {
 public:
  explicit AttentionRule(Contest& contest)
      : contest_(contest),
        attention_(contest.group),
        sequences_(std::max<std::int64_t>(contest.typical(attention_.sequences), 1)) {
    const auto per_sequence = [&](const Expr& length, AttentionOp::Input offsets) {
      return ceil_div(contest.typical(length), attention_.has(offsets) ? sequences_ : 1);
    };
    queries_ = per_sequence(attention_.queries, AttentionOp::cu_seqlens_q);
    keys_ = per_sequence(attention_.keys, AttentionOp::cu_seqlens_kv);
    if (attention_.op.window_left >= 0) keys_ = std::min(keys_, attention_.op.window_left + queries_);
  }

  void rank() {
    const std::int64_t rows = queries_ * attention_.heads_per_key_head;
    const bool is_decoding = rows <= 64 || queries_ == 1;
    if (is_decoding) offer_decode();
    const bool is_fp8 = attention_.op.operand_dtype == DType::e4m3;
    const std::span<const Tile> tall = is_fp8 ? std::span<const Tile>(tall_fp8_tiles) : tall_tiles;
    // The less the tensor cores have to do for a score, the sooner the third warpgroup pays.
    const bool is_masked = attention_.op.window_right >= 0;
    const std::int64_t long_row = (is_fp8 || attention_.value_size <= 64 ? 1024 : 4096) * (is_masked ? 4 : 1);
    if (rows >= 1024 && keys_ >= long_row && attention_.head_size <= 128) offer_prefill(tall);
    offer_prefill(square_tiles);
    offer_prefill(tall);
    if (!is_decoding) offer_decode();
  }

 private:
  std::optional<Choice> first_fit(std::span<const Tile> tiles, bool packs_all) const {
    for (const Tile& tile : tiles) {
      Choice choice(engines::hopper_attention,
                    {{"m", tile.m}, {"n", tile.n}, {"stages", tile.stages}, {"q_stages", tile.q_stages}});
      if (packs_all) choice.knobs.set("pack", widest_pack(attention_.heads_per_key_head, tile.m));
      if (contest_.fits(choice)) return choice;
    }
    return std::nullopt;
  }

  std::int64_t tiles(const Choice& choice) const {
    const int pack = choice.knobs["pack"];
    return sequences_ * (attention_.heads / pack) * ceil_div(queries_, choice.knobs["m"] / pack);
  }

  // Splits the keys until the blocks fill the GPU, where the engine allows it.
  void offer_split(const Choice& choice) {
    const std::int64_t parts =
        std::min(contest_.gpu.sm_count / std::max<std::int64_t>(tiles(choice), 1), keys_ / 256);
    Choice split = choice;
    split.knobs.set("split", static_cast<int>(std::max<std::int64_t>(parts, 1)));
    contest_.offer(split);
    contest_.offer(choice);
  }

  // Neighbouring blocks take neighbouring heads, and so read neighbouring memory.
  void offer_decode() {
    auto choice = first_fit(decode_tiles, true);
    if (!choice) return;
    choice->knobs.set("section", all_streams);
    choice->knobs.set("once", queries_ * attention_.heads_per_key_head <= 64 ? 1 : 0);
    offer_split(*choice);
  }

  void offer_prefill(std::span<const Tile> candidates) {
    auto choice = first_fit(candidates, queries_ < 128);
    if (!choice) return;
    const AttentionOp& op = attention_.op;
    const bool tiles_are_equal = op.window_right < 0 && op.window_left < 0 &&
                                 !attention_.has(AttentionOp::cu_seqlens_q) &&
                                 !attention_.has(AttentionOp::seqlens_kv);
    if (tiles_are_equal) {
      choice->knobs.set("schedule", 1);
    } else {
      // A section's keys and values take up to a third of L2.
      const std::int64_t bytes =
          keys_ * (attention_.head_size + attention_.value_size) * dtype_bits(op.operand_dtype) / 8;
      const std::uint64_t key_heads =
          std::max<std::int64_t>(contest_.gpu.l2_bytes / 3 / std::max<std::int64_t>(bytes, 1), 1);
      const std::uint64_t streams =
          std::bit_floor(key_heads) * attention_.heads_per_key_head / choice->knobs["pack"];
      choice->knobs.set("section", static_cast<int>(std::min<std::uint64_t>(streams, all_streams)));
      // Claiming tiles costs a launch, which pays only if blocks have several each.
      choice->knobs.set("schedule", tiles(*choice) > 2 * contest_.gpu.sm_count ? 2 : 0);
    }
    offer_split(*choice);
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
