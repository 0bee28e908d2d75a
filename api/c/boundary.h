// Where C meets C++: the handles, checks of pointers, and exceptions turned into statuses.
#pragma once

#include <memory>
#include <span>

#include "jit/support/fail.h"
#include "kiln/kiln.h"
#include "kiln/session.h"

struct kiln_session {
  kiln::Session session;
};

struct kiln_plan {
  kiln::Plan plan;
};

struct kiln_launch {
  kiln::Launch launch;
};

namespace kiln::c {

// Keeps the message of the exception being handled for kiln_last_error.
kiln_status record_failure() noexcept;

template <class Body>
kiln_status guard(Body body) noexcept {
  try {
    body();
    return KILN_OK;
  } catch (...) {
    return record_failure();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::invalid_argument, "{} is null", name);
  return pointer;
}

template <class T>
std::span<const T> array(const T* items, std::size_t count, std::size_t limit, const char* name) {
  if (count > limit)
    fail(ErrorCode::invalid_argument, "{} has {} items, over the limit of {}", name, count, limit);
  return {count == 0 ? items : required(items, name), count};
}

// Sets `*result` to a new handle around what `make` returns, or to null if that throws.
template <class Handle, class Make>
kiln_status create(Handle** result, const char* name, Make make) noexcept {
  return guard([&] {
    *required(result, name) = nullptr;
    *result = std::make_unique<Handle>(Handle{make()}).release();
  });
}

inline const char* or_empty(const char* text) { return text != nullptr ? text : ""; }

}  // namespace kiln::c
