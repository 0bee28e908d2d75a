// Marks a test that runs kernels.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <string_view>

#include "jit/launch/driver.h"

namespace kiln {

// Skips the test where there is no GPU for it. Under KILN_REQUIRE_GPU=1 it runs all the same, and so fails.
inline doctest::skip needs_gpu(bool is_present = has_gpu()) {
  const char* required = std::getenv("KILN_REQUIRE_GPU");
  return {!is_present && (required == nullptr || std::string_view(required) != "1")};
}

}  // namespace kiln
