// The entry point of a libFuzzer target. Each *_fuzzer.cpp includes this, and defines try_input.
#pragma once

#include <cstdint>
#include <string_view>

#include "jit/support/fail.h"

namespace kiln {

// May refuse its input with an Error. A broken expect(), or any other exception, is a finding.
void try_input(std::string_view input);

// For what follows from an input that was accepted: there, a refusal is a finding too.
template <class Check>
void expect_that(const char* invariant, Check holds) {
  try {
    expect(holds(), invariant);
  } catch (const Error& error) {
    fail(ErrorCode::internal, "{}", error.what());
  }
}

}  // namespace kiln

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t count) {
  try {
    kiln::try_input({reinterpret_cast<const char*>(bytes), count});
  } catch (const kiln::Error& error) {
    if (error.code() == kiln::ErrorCode::internal) throw;
  }
  return 0;
}
