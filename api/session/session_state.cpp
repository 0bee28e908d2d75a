// Settles a session's options, from its caller and from the environment.
#include "api/session/session_state.h"

#include <algorithm>
#include <cstdlib>

#include "jit/support/fail.h"
#include "jit/support/suggest.h"

namespace kiln {
namespace {

// `given`, else the variable as `parse` reads it, else `otherwise`. An empty variable counts as unset.
template <class T>
T setting(std::optional<T> given, const char* variable, T (*parse)(std::string_view), T otherwise) {
  if (given) return *given;
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return otherwise;
  try {
    return parse(text);
  } catch (const Error& error) {
    fail(error.code(), "{}: {}", variable, error.what());
  }
}

bool parse_compile(std::string_view name) { return parse_choice(name, "a policy", {"never", "auto"}) != 0; }

}  // namespace

Mode parse_mode(std::string_view name) {
  return static_cast<Mode>(parse_choice(name, "a mode", {"own", "best", "fallback"}));
}

Session::State::State(const SessionOptions& options)
    : log(setting(options.log_level, "KILN_LOG", parse_log_level,
                  options.log_sink ? LogLevel::warning : LogLevel::off),
          options.log_sink),
      mode(setting(options.mode, "KILN_MODE", parse_mode, Mode::own)),
      may_compile(setting(options.compile, "KILN_COMPILE", parse_compile, true)),
      gpu_is_named(!options.gpu.empty()),
      store(options.cache_dir.empty() ? default_cache_dir() : options.cache_dir, log) {
  if (gpu_is_named) gpu_ = gpu_named(options.gpu);
}

const GpuProfile& Session::State::gpu(int device) {
  const std::lock_guard lock(gpu_mutex_);
  if (gpu_) return *gpu_;
  try {
    gpu_ = machine().profile(machine().ordinal(device));
  } catch (const Error& error) {
    if (error.code() != ErrorCode::device) throw;
    fail(ErrorCode::device, "{}; to compile without a GPU, name one, as in --gpu h100", error.what());
  }
  return *gpu_;
}

}  // namespace kiln
