// A session's log.
#pragma once

#include <memory>
#include <string_view>
#include <utility>

#include "jit/support/format.h"
#include "kiln/log.h"

namespace kiln {

// "debug", "info", "warning", "error" or "off". Throws Error (invalid_argument) otherwise.
LogLevel parse_log_level(std::string_view name);

// Cheap to copy, and safe to share between threads. The default one is silent.
class Logger {
 public:
  Logger() = default;
  // With no sink, messages go to standard error. An exception from the sink is dropped.
  Logger(LogLevel level, LogSink sink);

  template <class... Args>
  void operator()(LogLevel level, fmt::format_string<Args...> message, Args&&... args) const {
    if (level >= level_) write(level, fmt::format(message, std::forward<Args>(args)...));
  }

 private:
  struct Backend;
  void write(LogLevel level, std::string_view message) const;

  LogLevel level_ = LogLevel::off;
  std::shared_ptr<Backend> backend_;
};

}  // namespace kiln
