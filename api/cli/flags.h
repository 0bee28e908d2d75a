// Declaring and parsing a command's flags. LLVM's parser keeps global state, so a process parses once.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/cli/commands.h"
#include "kiln/session.h"

namespace kiln::cli {

// Starts with the flags of every command. The references that it returns are filled by parse().
class Flags {
 public:
  Flags();
  ~Flags();

  const bool& toggle(const char* name, const char* help);
  // Empty only if the flag is absent.
  const std::string& text(const char* name, const char* value_name, const char* help);
  const std::vector<std::string>& repeated(const char* name, const char* value_name, const char* help);

  struct Operands {
    const char* name = "";
    std::size_t least = 0;
    std::size_t most = 0;
  };
  static constexpr std::size_t unlimited = -1;

  // Returns the operands. Throws Error (invalid_argument), and ends the process after --help.
  std::vector<std::string> parse(const Invocation& invocation, const Operands& operands);

  bool json() const { return json_; }
  // Its log goes to standard error.
  Session open_session() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
  const std::string& cache_;
  const std::string& gpu_;
  const std::string& mode_;
  const bool& json_;
};

// A number from 0 up, in decimal digits alone.
std::optional<std::int64_t> parse_count(std::string_view text);
// The value of --`flag`. Throws Error (invalid_argument).
int parse_positive(std::string_view flag, const std::string& text);

}  // namespace kiln::cli
