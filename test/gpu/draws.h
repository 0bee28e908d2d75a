// Seeded choices for the tests of attention's two passes.
#pragma once

#include <array>
#include <random>
#include <utility>

#include "kiln/graph.h"

namespace kiln::test {

struct Draws {
  template <class T, class... Others>
  T pick(T first, Others... others) {
    return std::array{first, others...}[random() % (1 + sizeof...(others))];
  }
  bool one_in(unsigned odds) { return random() % odds == 0; }
  int up_to(unsigned most) { return static_cast<int>(1 + random() % most); }

  // Of q and of v, in multiples of `unit`.
  std::pair<int, int> head_sizes(int unit) {
    const int qk_size = one_in(2) ? pick(64, 128, 192, 256) : unit * up_to(256 / unit);
    return {qk_size, one_in(4) ? unit * up_to(256 / unit) : qk_size == 192 ? 128 : qk_size};
  }

  AttentionOptions options() {
    using enum Causal;
    AttentionOptions drawn{.causal = pick(none, top_left, bottom_right, bottom_right),
                           .window_left = one_in(3) ? up_to(300) - 1 : -1,
                           .softcap = one_in(4) ? 3.0 : 0.0,
                           .lse_base2 = one_in(2)};
    if (drawn.causal == none && one_in(3)) drawn.window_right = up_to(100) - 1;
    return drawn;
  }

  std::mt19937 random;
};

}  // namespace kiln::test
