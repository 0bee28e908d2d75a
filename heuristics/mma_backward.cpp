// The ranking rule for attention's backward pass with mma.sync. Its order was measured on an H100, in bf16.
#include <algorithm>
#include <vector>

#include "heuristics/attention_shape.h"
#include "jit/support/math.h"

namespace kiln {
namespace {

struct MmaTile {
  int held;
  int streamed;
};

// Fastest first. The last fits every head size on every GPU.
constexpr MmaTile mma_tiles[] = {{128, 96}, {128, 64}, {128, 32}, {64, 64}, {64, 48}, {64, 32}, {64, 16}};
constexpr std::size_t most_offers = 2;

class MmaBackwardRule {
 public:
  explicit MmaBackwardRule(Contest& contest)
      : contest_(contest),
        shape_(contest),
        attention_(shape_.attention),
        packed_sequences_(attention_.has(AttentionOp::cu_seqlens_kv) ? shape_.sequences : 1),
        keys_(std::max<std::int64_t>(ceil_div(contest.typical(attention_.keys), packed_sequences_), 1)) {}

  void rank() {
    std::vector<Choice> choices;
    for (const auto& [m, n] : mma_tiles) {
      if (m > 64 && (keys_ <= 64 || 2 * tiles(m) * parts(m) <= contest_.gpu.sm_count)) continue;
      // Short sequences would leave too much of the last block empty.
      if (n > 64 && shape_.queries < 1024) continue;
      Choice choice(engines::mma_backward,
                    {{"m", m}, {"n", n}, {"split", parts(m)}, {"section", section(m)}});
      if (contest_.fits(choice)) choices.push_back(choice);
    }
    // A launch for dQ repeats two of the five products, which costs more than the next smaller tile does.
    std::stable_partition(choices.begin(), choices.end(),
                          [](const Choice& choice) { return choice.knobs["dq"] != 0; });
    for (std::size_t i = 0; i < std::min(choices.size(), most_offers); ++i) contest_.offer(choices[i]);
  }

 private:
  std::int64_t tiles(int m) const {
    return shape_.sequences * (attention_.heads / attention_.heads_per_key_head) * ceil_div(keys_, m);
  }

  // Tiles of unequal length balance only if the GPU has a few waves of them.
  std::int64_t wanted_tiles() const { return contest_.gpu.sm_count * (shape_.tiles_are_equal() ? 1 : 4); }

  int parts(int m) const {
    return shape_.dividing_heads(std::min<std::int64_t>(wanted_tiles() / tiles(m), 256));
  }

  int section(int m) const {
    if (shape_.tiles_are_equal()) return 1;
    return static_cast<int>(
        std::max<std::int64_t>(wanted_tiles() / (ceil_div(keys_, m) * packed_sequences_), 1));
  }

  Contest& contest_;
  AttentionShape shape_;
  const Attention& attention_;
  std::int64_t packed_sequences_;  // that share a tensor's tokens
  std::int64_t keys_;              // of a typical sequence
};

}  // namespace

void rank_mma_backward(Contest& contest) {
  if (contest.admits(engines::mma_backward)) MmaBackwardRule(contest).rank();
}

}  // namespace kiln
