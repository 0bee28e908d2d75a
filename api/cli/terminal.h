// Text for people. All of it passes through printable(), so no name can send a terminal a command.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jit/support/format.h"
#include "kiln/session.h"

namespace kiln::cli {

void print_line(std::string_view line, std::FILE* stream = stdout);
// For Kiln's own text, whose line breaks are kept.
void print_lines(std::string_view text, std::FILE* stream = stdout);

// A line of the results.
template <class... Args>
void print(fmt::format_string<Args...> line, Args&&... args) {
  print_line(fmt::format(line, std::forward<Args>(args)...));
}

// A line of anything else.
template <class... Args>
void note(fmt::format_string<Args...> line, Args&&... args) {
  print_line(fmt::format(line, std::forward<Args>(args)...), stderr);
}

// Rows of cells, printed in aligned columns. An empty first column indents the rest.
using Table = std::vector<std::vector<std::string>>;
// To keep within `most_width`, the widest columns are cut.
void print_table(Table rows, std::FILE* stream = stdout, std::size_t most_width = SIZE_MAX);

inline constexpr std::size_t terminal_width = 100;

// Breaks lines after the first character of `break_after` that will do, and indents the later ones further.
void print_wrapped(std::string_view text, std::string_view indent, std::string_view break_after);

// Enough digits to tell apart the keys of any real cache.
inline constexpr std::size_t shown_key_digits = 12;

// Unless it is wide, the table fits a terminal and abbreviates the plans.
void print_plans(const std::vector<PlanInfo>& plans, bool is_wide = false);

// On a terminal, one line that is drawn over, with the time left. Elsewhere, a line for each step.
class Progress {
 public:
  ~Progress();
  void show(int done, int total, const std::string& what);

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool is_drawn_ = false;
};

// "1 plan", "2 plans"
std::string counted(std::int64_t count, std::string_view noun);
// "12.3 us", or "-"
std::string show_time(std::optional<double> time_us);
std::string show_rate(std::optional<double> tflops);
std::string show_margin(std::optional<double> margin);

}  // namespace kiln::cli
