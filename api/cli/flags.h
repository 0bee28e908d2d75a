// A command's flags, and the graphs and sizes that they select. LLVM's parser keeps global state, so a
// process parses once.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "api/cli/commands.h"
#include "kiln/graph.h"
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
  Session open_session(std::optional<bool> compile = {}) const;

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

struct GraphSource {
  std::string origin;  // for messages
  std::vector<Graph> graphs;
};

// Gives the graphs the values of each --dim. A range stands for its two ends and for the greatest value of
// each bucket between them.
std::vector<Graph> with_dims(std::vector<GraphSource> sources, const std::vector<std::string>& dims);

// The flags that change a command's graphs.
struct GraphFlags {
  explicit GraphFlags(Flags& flags);

  bool any() const { return !dims.empty() || !max_sms.empty() || batch_invariant; }
  // Adds the constraints that were given to the graph's own.
  void constrain(Graph& graph) const;
  // A graph file, with its constraints and its values of --dim.
  Graph load(const std::string& path) const;

  const std::vector<std::string>& dims;
  const std::string& max_sms;
  const bool& batch_invariant;
};

// One value for each symbol that has some. It refers to the graph's symbols.
using Sizes = std::vector<Dim>;

// Every combination of the graph's values, with the last symbol changing fastest.
std::vector<Sizes> combinations(const Graph& graph);

// "b=1 s=512"
std::string show_sizes(const Sizes& sizes);

}  // namespace kiln::cli
