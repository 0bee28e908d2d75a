// The remote backend on a Redis or Valkey server.
#pragma once

#include <chrono>
#include <memory>

#include "cache/remote/backend.h"

namespace kiln {

struct RedisAddress {
  std::string user, password, host;
  int port = 6379;
  int database = 0;

  // redis://[[user]:password@]host[:port][/database]. Throws Error (invalid_argument), quoting none of it.
  static RedisAddress parse(std::string_view url);
};

// Connects to nothing yet. Each call gives up after `timeout`. Only the first failure throws: from then on
// reads miss and writes are dropped. If the server refused only a write, reads go on.
std::unique_ptr<RemoteBackend> redis_backend(RedisAddress address, std::chrono::milliseconds timeout);

}  // namespace kiln
