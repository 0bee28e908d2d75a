// Finds the command, and turns its errors into messages and exit statuses.
#include <cstdio>

#include "api/cli/commands.h"
#include "api/cli/terminal.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::cli {
namespace {

struct Command {
  std::string_view name;
  std::string_view operands;
  std::string_view summary;
  ExitStatus (*run)(const Invocation&);
};

constexpr Command commands[] = {
    {"warm", "GRAPH...", "compiles graphs, or a whole model, into the cache", warm},
    {"list", "", "lists the cached plans", list},
    {"show", "KEY", "shows a plan's graph, knobs, parameter tables, resources and timings", show},
    {"clear", "KEY...", "removes plans from the cache", clear},
    {"explain", "GRAPH", "ranks the plans for a graph, and says why other engines decline", explain},
    {"run", "GRAPH", "runs a graph on random inputs, and prints the time", run},
    {"pin", "GRAPH", "fixes the plan for a graph's sizes; with no graph, lists the pins", pin},
    {"verify", "", "checks every checksum of the cache", verify},
    {"export", "FILE", "writes the cache as one sealed bundle", export_bundle},
    {"import", "FILE", "merges a bundle into the cache", import_bundle},
    {"doctor", "", "reports on the driver, the GPUs, NVRTC and the cache", doctor},
};

void print_usage(std::FILE* stream) {
  print_lines(
      "Kiln compiles graphs of tensor ops into GPU kernels, and caches them.\n\n"
      "usage: kiln COMMAND [FLAGS]\n\n",
      stream);
  Table rows;
  for (const Command& command : commands) {
    rows.push_back({"", fmt::format("{} {}", command.name, command.operands), std::string(command.summary)});
  }
  print_table(rows, stream);
  print_lines("\n`kiln COMMAND --help` lists a command's flags, and `kiln --version` prints the version.",
              stream);
}

ExitStatus dispatch(std::span<char* const> words) {
  if (words.empty()) {
    print_usage(stderr);
    return bad_input;
  }
  const std::string_view name = words[0];
  if (name == "--help" || name == "-h" || name == "help") {
    print_usage(stdout);
    return done;
  }
  if (name == "--version") {
    print("kiln {}", version());
    return done;
  }
  std::vector<std::string_view> names;
  for (const Command& command : commands) {
    if (command.name == name) return command.run({name, command.summary, words.subspan(1)});
    names.push_back(command.name);
  }
  if (name.starts_with('-'))
    fail(ErrorCode::invalid_argument, "flags go after the command, as in `kiln list --json`");
  fail(ErrorCode::invalid_argument, "{} is not a command{}", quote(name), suggest(name, names));
}

ExitStatus report(const Error& error) {
  // Only a compiler's log has line breaks of its own. Any other came in with a name.
  if (error.code() == ErrorCode::compiler) {
    print_lines(std::string("kiln: ") + error.what(), stderr);
  } else {
    print_line(std::string("kiln: ") + error.what(), stderr);
  }
  return error.code() == ErrorCode::invalid_graph || error.code() == ErrorCode::invalid_argument ? bad_input
                                                                                                 : failed;
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) {
  using namespace kiln::cli;
  try {
    const ExitStatus status = dispatch({argv + (argc > 0 ? 1 : 0), argv + argc});
    if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return status;
    std::perror("kiln: cannot write the results");
  } catch (const kiln::Error& error) {
    return report(error);
  } catch (const std::exception& error) {
    print_line(std::string("kiln: ") + error.what(), stderr);
  }
  return failed;
}
