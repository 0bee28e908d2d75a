// Text for people. All of it passes through printable(), so no name can send a terminal a command.
#pragma once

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
void print_table(Table rows, std::FILE* stream = stdout);

// Enough digits to tell apart the keys of any real cache.
inline constexpr std::size_t shown_key_digits = 12;

void print_plans(const std::vector<PlanInfo>& plans);

// "1 plan", "2 plans"
std::string counted(std::int64_t count, std::string_view noun);
// "12.3 us", or "-"
std::string show_time(std::optional<double> time_us);
std::string show_rate(std::optional<double> tflops);
std::string show_margin(std::optional<double> margin);

}  // namespace kiln::cli
