// Turns exceptions into statuses and messages.
#include "api/c/boundary.h"

#include <new>
#include <stdexcept>

namespace kiln::c {
namespace {

static_assert(KILN_INVALID_GRAPH == int(ErrorCode::invalid_graph) &&
              KILN_INTERNAL == int(ErrorCode::internal));

// Holding the exception keeps its message alive with no allocation, which might fail in turn.
thread_local std::exception_ptr last_failure;
thread_local const char* last_message = "";

}  // namespace

kiln_status record_failure() noexcept {
  last_failure = std::current_exception();
  try {
    throw;
  } catch (const Error& error) {
    last_message = error.what();
    return static_cast<kiln_status>(error.code());
  } catch (const std::bad_alloc&) {
    last_message = "the host is out of memory";
    return KILN_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_message = error.what();
  } catch (...) {
    last_message = "an exception of an unknown type";
  }
  return KILN_INTERNAL;
}

}  // namespace kiln::c

const char* kiln_last_error() { return kiln::c::last_message; }
