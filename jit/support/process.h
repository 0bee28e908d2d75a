// Helper processes: programs from Kiln's libexec folder that do what could crash, hang or disturb the host.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "kiln/error.h"

namespace kiln {

// A request or its reply. The fields hold any bytes.
using Message = std::vector<std::string>;

// The helper did not start, or did not answer. Its code is `compiler`.
struct HelperFailure : Error {
  enum class Cause { not_started, crashed, timed_out };

  HelperFailure(Cause why, const std::string& message) : Error(ErrorCode::compiler, message), cause(why) {}

  Cause cause;
};

// The time that this environment variable gives in seconds, or `otherwise`. Throws Error (invalid_argument).
std::chrono::milliseconds timeout_setting(const char* variable, std::chrono::seconds otherwise);

// One running helper, for one thread at a time. It ends with this object or with the host, whichever is
// first.
//
// The host keeps its signal handlers and its standard descriptors, and gets no SIGPIPE. The helper detaches
// itself at once, so a host that waits for all its children never waits for it. A forked copy of the host
// loses its connection to the helper, and must not use or destroy this object.
class HelperProcess {
 public:
  // Throws HelperFailure.
  explicit HelperProcess(std::string name);
  HelperProcess(const HelperProcess&) = delete;
  HelperProcess& operator=(const HelperProcess&) = delete;
  ~HelperProcess();

  // Throws the Error that the helper's handler threw, or HelperFailure, after which this object is useless.
  Message call(const Message& request, std::chrono::milliseconds timeout);
  // Whether it has ended, as it does when it has been idle for a while.
  bool has_ended() const;

 private:
  const std::string name_;
  int socket_ = -1;
  pid_t process_ = 0;
};

// The whole of a helper's main(): answers requests until the host goes away.
[[noreturn]] void serve_host(const std::function<Message(const Message&)>& handler);

}  // namespace kiln
