// The interface of a remote backend: a key-value store of small bundles, which several hosts share.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "jit/support/hash.h"

namespace kiln {

// Safe to share between threads, and to use on both sides of a fork. Its functions throw Error (storage).
class RemoteBackend {
 public:
  // A plan with its kernels; a kernel; all the timings of a problem; a pin.
  enum class Kind { plans, kernels, timings, pins };

  virtual ~RemoteBackend() = default;

  virtual const std::string& name() const = 0;
  virtual bool has(Kind kind, const Key& key) = 0;
  virtual std::optional<std::string> get(Kind kind, const Key& key) = 0;
  // Replaces what the key had. A reader gets the old bundle or the new, never a mix.
  virtual void put(Kind kind, const Key& key, std::string_view bundle) = 0;

 protected:
  static const char* name_of(Kind kind) {
    constexpr const char* names[] = {"plans", "kernels", "timings", "pins"};
    return names[static_cast<int>(kind)];
  }
};

}  // namespace kiln
