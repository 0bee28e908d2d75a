// Declaring and parsing a command's flags.
#include "api/cli/flags.h"

#include <llvm/Support/CommandLine.h>

#include <deque>

#include "api/cli/terminal.h"
#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln::cli {

namespace cl = llvm::cl;

// Options are registered by address, and a deque never moves them.
struct Flags::State {
  cl::OptionCategory category{"Command"};
  std::deque<cl::opt<bool>> toggles;
  std::deque<cl::opt<std::string>> texts;
  std::deque<cl::list<std::string>> lists;
};

Flags::Flags()
    : state_(std::make_unique<State>()),
      cache_(text("cache", "DIR",
                  "The cache folder (default: KILN_CACHE_DIR, else kiln in the user's cache folder)")),
      gpu_(text("gpu", "NAME", "The GPU to plan for, such as h100 (default: the one present)")),
      mode_(text("mode", "MODE", "own, best or fallback (default: KILN_MODE, else own)")),
      json_(toggle("json", "Print the results as one JSON object")) {}

Flags::~Flags() = default;

const bool& Flags::toggle(const char* name, const char* help) {
  return state_->toggles
      .emplace_back(llvm::StringRef(name), cl::desc(help), cl::ZeroOrMore, cl::cat(state_->category))
      .getValue();
}

const std::string& Flags::text(const char* name, const char* value_name, const char* help) {
  return state_->texts.emplace_back(llvm::StringRef(name), cl::value_desc(value_name), cl::desc(help),
                                    cl::ZeroOrMore, cl::cat(state_->category));
}

const std::vector<std::string>& Flags::repeated(const char* name, const char* value_name, const char* help) {
  return state_->lists.emplace_back(llvm::StringRef(name), cl::value_desc(value_name), cl::desc(help),
                                    cl::cat(state_->category));
}

std::vector<std::string> Flags::parse(const Invocation& invocation, const Operands& operands) {
  const std::string usage = fmt::format("{}{}", operands.name, operands.most > 1 ? "..." : "");
  const cl::list<std::string>& given =
      state_->lists.emplace_back(cl::Positional, cl::desc(usage), cl::cat(state_->category));
  cl::HideUnrelatedOptions(state_->category);
  cl::SetVersionPrinter([](llvm::raw_ostream& out) { out << "kiln " << version() << '\n'; });

  const std::string program = fmt::format("kiln {}", invocation.command);
  std::vector<const char*> words{program.c_str()};
  words.insert(words.end(), invocation.arguments.begin(), invocation.arguments.end());
  std::string complaints;
  llvm::raw_string_ostream stream(complaints);
  const bool parsed =
      cl::ParseCommandLineOptions(static_cast<int>(words.size()), words.data(),
                                  fmt::format("{} {}\n", program, invocation.summary), &stream);
  print_lines(stream.str(), stderr);
  if (!parsed) fail(ErrorCode::invalid_argument, "the flags are not valid");

  // An unset shell variable must not turn `clear --all --cache "$dir"` on the default cache, nor make the
  // next flag a value.
  for (const cl::opt<std::string>& flag : state_->texts) {
    if (flag.getNumOccurrences() == 0 || (!flag.empty() && !flag.starts_with("--"))) continue;
    fail(ErrorCode::invalid_argument, "--{} needs a value", flag.ArgStr.str());
  }
  if (given.size() < operands.least)
    fail(ErrorCode::invalid_argument, "usage: {} {} [FLAGS]", program, usage);
  if (given.size() > operands.most) {
    fail(ErrorCode::invalid_argument, "{} takes {}, but was also given {}", invocation.command,
         operands.most == 0 ? "only flags" : "one " + usage, quote(given[operands.most]));
  }
  return {given.begin(), given.end()};
}

Session Flags::open_session() const {
  const auto log = [](LogLevel level, std::string_view message) {
    note("kiln: {}{}", level == LogLevel::warning ? "warning: " : "", message);
  };
  return Session({.cache_dir = cache_,
                  .gpu = gpu_,
                  .mode = mode_.empty() ? std::nullopt : std::optional(parse_mode(mode_)),
                  .log_sink = log});
}

std::optional<std::int64_t> parse_count(std::string_view text) {
  std::int64_t count = 0;
  if (text.starts_with('-') || llvm::StringRef(text).getAsInteger(10, count)) return std::nullopt;
  return count;
}

int parse_positive(std::string_view flag, const std::string& text) {
  constexpr std::int64_t most = 1 << 24;
  const std::int64_t count = parse_count(text).value_or(0);
  if (count < 1 || count > most)
    fail(ErrorCode::invalid_argument, "--{} is {}, but must be a whole number from 1 to {}", flag, text,
         most);
  return static_cast<int>(count);
}

}  // namespace kiln::cli
