// The commands of the `kiln` program. Each declares its flags, parses them and returns the exit status.
#pragma once

#include <span>
#include <string_view>

namespace kiln::cli {

enum ExitStatus { done = 0, failed = 1, bad_input = 2 };

struct Invocation {
  std::string_view command;
  std::string_view summary;
  std::span<char* const> arguments;  // those after the command
};

ExitStatus warm(const Invocation& invocation);
ExitStatus list(const Invocation& invocation);
ExitStatus show(const Invocation& invocation);
ExitStatus clear(const Invocation& invocation);
ExitStatus explain(const Invocation& invocation);
ExitStatus run(const Invocation& invocation);
ExitStatus pin(const Invocation& invocation);
ExitStatus verify(const Invocation& invocation);
ExitStatus export_bundle(const Invocation& invocation);
ExitStatus import_bundle(const Invocation& invocation);
ExitStatus doctor(const Invocation& invocation);

}  // namespace kiln::cli
