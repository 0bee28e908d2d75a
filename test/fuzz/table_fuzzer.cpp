// Stored parameter tables: what is accepted survives being stored again.
#include "cache/format/variant_text.h"
#include "test/fuzz/fuzzer.h"

void kiln::try_input(std::string_view input) {
  constexpr int kernel_count = 2;
  const Variant variant = decode_variant(input, kernel_count);
  expect_that("a stored table reads back",
              [&] { return decode_variant(encode_variant(variant), kernel_count) == variant; });
}
