// The ranking rule for attention's backward pass. Its tiles and thresholds were measured on an H100, in bf16.
#include <algorithm>
#include <span>
#include <string>

#include "heuristics/attention_shape.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

struct Tile {
  int held;
  int streamed;
};

// In each list, the first that fits a head size is the fastest for it. The tall ones fit heads of up to 64,
// where a third warpgroup hides the exponentials, and are left out for short sequences.
constexpr Tile key_tiles[] = {{192, 64}, {128, 128}, {128, 96}, {128, 64}, {128, 48}};
constexpr Tile query_tiles[] = {{192, 96}, {128, 128}, {128, 96}, {128, 64}};

class HopperRule {
 public:
  explicit HopperRule(Contest& contest)
      : contest_(contest),
        shape_(contest),
        attention_(shape_.attention),
        keys_(std::max<std::int64_t>(contest.typical(attention_.keys) /
                                         (attention_.has(AttentionOp::cu_seqlens_kv) ? shape_.sequences : 1),
                                     1)) {}

  void offer(bool adds_dq) {
    Choice choice(engines::hopper_backward, {{"add_dq", adds_dq ? 1 : 0}});
    take_first_fit(choice, "", key_tiles);
    if (!adds_dq) take_first_fit(choice, "q_", query_tiles);
    if (std::max(attention_.head_size, attention_.value_size) <= 64) choice.knobs.set("held_stages", 2);
    divide_work(choice);
    contest_.offer(choice);
  }

  // Clearing and rounding the sums of dQ pays only for long sequences, and heads that fill their boxes.
  bool favours_adding() const { return keys_ >= 768 && attention_.head_size % 64 == 0; }

 private:
  void take_first_fit(Choice& choice, const std::string& prefix, std::span<const Tile> tiles) const {
    for (const Tile& tile : tiles.subspan(keys_ < 1024 ? 1 : 0)) {
      Choice trial = choice;
      trial.knobs.set(prefix + "m", tile.held);
      trial.knobs.set(prefix + "n", tile.streamed);
      if (!contest_.fits(trial)) continue;
      choice = trial;
      return;
    }
  }

  void divide_work(Choice& choice) const {
    const int sharing = attention_.heads_per_key_head;
    const int wave = contest_.gpu.sm_count;
    const std::int64_t tiles =
        shape_.sequences * (attention_.heads / sharing) * ceil_div(keys_, choice.knobs["m"]);

    // Tiles of unequal length need two waves to balance.
    const int parts =
        shape_.dividing_heads(std::min<std::int64_t>(wave * (shape_.tiles_are_equal() ? 1 : 2) / tiles, 256));
    choice.knobs.set("split", parts);
    // A section of just under a wave keeps the least in L2. The long tiles of several heads balance better in
    // two.
    if (!shape_.tiles_are_equal()) choice.knobs.set("section", (wave - wave / 8) * (parts < sharing ? 2 : 1));
  }

  Contest& contest_;
  AttentionShape shape_;
  const Attention& attention_;
  std::int64_t keys_;  // of a typical sequence, whatever its window
};

}  // namespace

void rank_attention_backward(Contest& contest) {
  if (contest.mode == Mode::fallback) {
    contest.refuse(engines::hopper_backward, "the mode is fallback");
  } else if (contest.admits(engines::hopper_backward)) {
    HopperRule rule(contest);
    rule.offer(rule.favours_adding());
    rule.offer(!rule.favours_adding());
  }
  if (contest.ranking.plans.empty()) rank_mma_backward(contest);
}

}  // namespace kiln
