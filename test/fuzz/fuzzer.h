// The entry point of a libFuzzer target. Each *_fuzzer.cpp includes this, and defines try_input.
#pragma once

#include <cstdint>
#include <string_view>

#include "kiln/error.h"

namespace kiln {

// May refuse its input with an Error. A broken expect(), or any other exception, is a finding.
void try_input(std::string_view input);

}  // namespace kiln

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t count) {
  try {
    kiln::try_input({reinterpret_cast<const char*>(bytes), count});
  } catch (const kiln::Error& error) {
    if (error.code() == kiln::ErrorCode::internal) throw;
  }
  return 0;
}
