// How a host receives Kiln's messages.
#pragma once

#include <functional>
#include <string_view>

namespace kiln {

enum class LogLevel { debug, info, warning, error, off };

// Called from any thread that uses the session, one call at a time.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

}  // namespace kiln
