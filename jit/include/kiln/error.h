// The one exception type that Kiln throws.
#pragma once

#include <stdexcept>
#include <string>

#include "kiln/export.h"

namespace kiln {

// The numbers are fixed: they are also the status codes of the C interface.
enum class ErrorCode {
  invalid_graph = 1,     // the graph breaks a rule or a limit
  invalid_argument = 2,  // a tensor, size, name or option does not fit the graph or the call
  unsupported = 3,       // the request is valid, but no engine serves it on this GPU
  not_cached = 4,        // the plan is not in the cache, and compiling is forbidden
  compiler = 5,          // NVRTC is missing, or it failed
  device = 6,            // there is no driver or GPU, or a driver call failed
  storage = 7,           // a call whose job is to read or change the cache could not
  internal = 8,          // a bug in Kiln
};

class KILN_API Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}

  ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace kiln
