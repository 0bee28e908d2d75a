// Throwing kiln::Error with a formatted message.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "jit/support/format.h"
#include "kiln/error.h"

namespace kiln {

// Why something cannot be done, or nothing if it can. A refusal is a value, not an exception.
using Unsupported = std::optional<std::string>;

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(ErrorCode code, fmt::format_string<Args...> message,
                                                 Args&&... args) {
  throw Error(code, fmt::format(message, std::forward<Args>(args)...));
}

// For what only a bug in Kiln can break. Bad input goes to fail() with its own code.
inline void expect(bool holds, const char* invariant) {
  if (!holds) fail(ErrorCode::internal, "a bug in Kiln: expected that {}", invariant);
}

}  // namespace kiln
