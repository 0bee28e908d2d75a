// What Kiln asks of a vendor's library, which computes a step in place of a kernel. Each library has a folder
// in jit/vendor/.
#pragma once

#include <string_view>
#include <vector>

#include "jit/launch/driver.h"

namespace kiln {

// The knob and the scalar slot that hold the version of the library that an algorithm belongs to.
inline constexpr std::string_view version_setting = "version";
// As that version: the plan names no algorithm, and the library chooses.
inline constexpr int any_version = 0;

// A `call` is the struct that a step's table fills, as it would a kernel's parameters. Safe to share between
// threads. Its methods work on the thread's device, and throw Error (device).
class VendorLibrary {
 public:
  virtual ~VendorLibrary() = default;

  virtual int version() const = 0;
  // What the library's own rule would try, best first: the values of its engine's knobs, in their order.
  virtual std::vector<std::vector<int>> suggest(const void* call, int most) const = 0;
  // At sizes that the call's algorithm cannot serve, the library's first suggestion runs. Returns false, with
  // nothing launched, if it has none.
  virtual bool run(const void* call, CUstream stream) const = 0;
};

// What is known of a library without opening it.
struct Vendor {
  std::string_view name;      // in stored plans
  std::string_view title;     // in messages
  std::string_view function;  // what a step calls
  int call_bytes;             // a stored plan's call may be shorter, and its other fields are then 0
  // Throws Error if the library is missing, and tries again at the next call.
  const VendorLibrary& (*open)();
};

}  // namespace kiln
