// Checks that a call fails with the right code and message.
#pragma once

#include <doctest/doctest.h>

#include <string>
#include <string_view>

#include "kiln/error.h"

namespace kiln {

template <class Call>
void check_rejects(ErrorCode code, std::string_view words, Call call) {
  INFO("expected an error that says: ", std::string(words));
  try {
    call();
    // Not FAIL_CHECK, which goes unseen in a Child.
    CHECK_MESSAGE(false, "the call succeeded");
  } catch (const Error& error) {
    const std::string message = error.what();
    CHECK_MESSAGE(error.code() == code, message);
    CHECK_MESSAGE(message.find(words) != std::string::npos, message);
  }
}

}  // namespace kiln
