// A session's log. This is the only file that includes spdlog, which is slow to compile.
#include "jit/support/logger.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <array>
#include <mutex>

#include "jit/support/text.h"

namespace kiln {
namespace {

// In the order of LogLevel.
constexpr std::array spdlog_levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn,
                                   spdlog::level::err, spdlog::level::off};

class HostSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit HostSink(LogSink host) : sink_(std::move(host)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const auto level = std::find(spdlog_levels.begin(), spdlog_levels.end(), message.level);
    try {
      sink_(static_cast<LogLevel>(level - spdlog_levels.begin()),
            {message.payload.data(), message.payload.size()});
    } catch (...) {
      // A failing log must not fail the job, and there is nowhere left to report it.
    }
  }
  void flush_() override {}

  LogSink sink_;
};

}  // namespace

LogLevel parse_log_level(std::string_view name) {
  if (name == "warn") return LogLevel::warning;
  return static_cast<LogLevel>(
      parse_choice(name, "a log level", {"debug", "info", "warning", "error", "off"}));
}

struct Logger::Backend : spdlog::logger {
  using spdlog::logger::logger;
};

Logger::Logger(LogLevel level, LogSink sink) : level_(level) {
  if (level == LogLevel::off) return;
  if (sink) {
    backend_ = std::make_shared<Backend>("kiln", std::make_shared<HostSink>(std::move(sink)));
  } else {
    backend_ = std::make_shared<Backend>("kiln", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    backend_->set_pattern("%n: %l: %v");
  }
  backend_->set_level(spdlog::level::debug);
}

void Logger::write(LogLevel level, std::string_view message) const {
  backend_->log(spdlog_levels.at(static_cast<std::size_t>(level)),
                spdlog::string_view_t(message.data(), message.size()));
}

}  // namespace kiln
