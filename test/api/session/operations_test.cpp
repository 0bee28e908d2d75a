// The operations behind a rate in TFLOP/s.
#include "api/session/operations.h"

#include <doctest/doctest.h>

#include "test/support/attention_case.h"

namespace kiln {

TEST_CASE("attention counts its visible pairs, unless their number is data") {
  const auto count = [](const AttentionOptions& options, bool lengths = false) {
    const AttentionCase attention{
        .batch = 3, .queries = 2, .keys = 5, .heads = 2, .lengths = lengths, .options = options};
    return count_operations(canonicalize(GraphAccess::def(attention.graph())).problem, {});
  };
  constexpr double per_pair = 3 * 2 * 2 * (16 + 16);
  CHECK(count({}) == 10 * per_pair);
  CHECK(count({.causal = Causal::top_left}) == 3 * per_pair);
  CHECK(count({.causal = Causal::bottom_right}) == 9 * per_pair);
  CHECK(count({.causal = Causal::bottom_right, .window_left = 1}) == 4 * per_pair);
  CHECK_FALSE(count({}, true).has_value());
}

}  // namespace kiln
