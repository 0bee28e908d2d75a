// What the store's tests share.
#pragma once

#include <doctest/doctest.h>

#include "test/support/child.h"
#include "test/support/sample_plans.h"
#include "test/support/scratch_cache.h"

namespace kiln {

inline Pin sample_pin() { return {R"({"ops": []})", "h100", "m=65..128", "gemm[stages=4]", 1}; }

// What the files in format_1 hold.
inline void fill_with_each_kind(Store& store) {
  for (int number = 0; number < 2; ++number) REQUIRE_FALSE(store.put_plan(sample_plan(number, 100)));
  REQUIRE_FALSE(store.put_timing(sample_timing(sample_plan(0, 100), "128", 2.5)));
  store.change_pins({sample_pin()}, {});
}

inline void check_has_each_kind(Store& store) {
  CHECK(store.find_plan(numbered_key(1)) == sample_plan(1, 100));
  CHECK(all_plans(store).size() == 2);
  CHECK(store.summary(store.resolve(numbered_key(0).hex().substr(0, 6))).value().time_us == 2.5);
  CHECK(store.pins() == std::vector{sample_pin()});
  const Verification found = store.verify();
  CHECK(found.whole == Tally{2, 1, 1});
  CHECK(found.damage.empty());
}

}  // namespace kiln
