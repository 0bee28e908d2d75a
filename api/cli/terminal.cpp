// Text for people.
#include "api/cli/terminal.h"

#include <llvm/ADT/StringExtras.h>
#include <llvm/Support/Unicode.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "jit/support/text.h"

namespace kiln::cli {
namespace {

std::size_t width_of(const std::string& cell) {
  const int columns = llvm::sys::unicode::columnWidthUTF8(cell);
  return columns < 0 ? cell.size() : columns;
}

std::string cut_to(std::string cell, std::size_t width) {
  if (width_of(cell) <= width) return cell;
  while (width_of(cell) + 3 > width) {
    while ((cell.back() & 0xC0) == 0x80) cell.pop_back();  // the later bytes of a character
    cell.pop_back();
  }
  return cell + "...";
}

// Each engine with its tile: "hopper_gemm 128x160, 128x256".
std::string summarize_plan(llvm::StringRef name) {
  std::string summary;
  llvm::StringRef last_engine;
  for (auto [choice, rest] = llvm::getToken(name, "|+"); !choice.empty();
       std::tie(choice, rest) = llvm::getToken(rest, "|+")) {
    const auto [engine, list] = choice.split('[');
    std::map<llvm::StringRef, llvm::StringRef> knobs;
    for (const llvm::StringRef setting : llvm::split(list.split(']').first, ','))
      knobs.insert(setting.split('='));
    std::vector<std::string> words;
    if (engine != std::exchange(last_engine, engine)) words.push_back(engine.str());
    if (knobs.contains("m") && knobs.contains("n"))
      words.push_back(knobs["m"].str() + "x" + knobs["n"].str());
    if (!words.empty()) summary += (summary.empty() ? "" : ", ") + join(words, " ");
  }
  return summary;
}

}  // namespace

void print_line(std::string_view line, std::FILE* stream) {
  std::fputs((printable(line) + '\n').c_str(), stream);
}

void print_lines(std::string_view text, std::FILE* stream) {
  for (llvm::StringRef rest = text; !rest.empty(); rest = rest.split('\n').second) {
    print_line(rest.split('\n').first, stream);
  }
}

void print_wrapped(std::string_view text, std::string_view indent, std::string_view break_after) {
  const std::string hanging = std::string(indent) + "   ";
  for (std::string_view margin = indent; !text.empty(); margin = hanging) {
    const std::size_t room = terminal_width - margin.size();
    std::size_t end = text.npos;
    for (const char separator : text.size() > room ? break_after : "") {
      if (end == text.npos) end = text.rfind(separator, room - 1);
    }
    const std::string_view line = text.substr(0, end == text.npos ? end : end + 1);
    print("{}{}", margin, llvm::StringRef(line).rtrim(' ').str());
    text.remove_prefix(line.size());
  }
}

void print_table(Table rows, std::FILE* stream, std::size_t most_width) {
  std::vector<std::size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], width_of(row[column]));
    }
  }
  while (std::reduce(widths.begin(), widths.end()) + 2 * widths.size() - 2 > most_width && !widths.empty())
    --*std::max_element(widths.rbegin(), widths.rend());
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string cell = cut_to(row[column], widths[column]);
      line.append(cell).append(widths[column] - width_of(cell) + 2, ' ');
    }
    print_line(llvm::StringRef(line).rtrim(' '), stream);
  }
}

void print_plans(const std::vector<PlanInfo>& plans, bool is_wide) {
  Table rows{{"KEY", "GRAPH", "SIZES", "GPU", "TIME", "TFLOP/S", "MARGIN", "PLAN", ""}};
  for (const PlanInfo& plan : plans) {
    rows.push_back({plan.key.substr(0, shown_key_digits), plan.name, plan.sizes.empty() ? "-" : plan.sizes,
                    plan.gpu, show_time(plan.time_us), show_rate(plan.tflops), show_margin(plan.margin),
                    is_wide ? plan.plan : summarize_plan(plan.plan),
                    plan.pinned  ? (plan.stale ? "(pinned, stale)" : "(pinned)")
                    : plan.stale ? "(stale)"
                                 : ""});
  }
  const auto is_timed = [](const PlanInfo& plan) { return plan.time_us.has_value(); };
  if (!is_wide && std::none_of(plans.begin(), plans.end(), is_timed)) {
    for (std::vector<std::string>& row : rows) row.erase(row.begin() + 4, row.begin() + 7);
  }
  print_table(std::move(rows), stdout, is_wide ? SIZE_MAX : terminal_width);
}

Progress::~Progress() {
  if (is_drawn_) std::fputs("\r\033[K", stderr);
}

void Progress::show(int done, int total, const std::string& what) {
  if (isatty(STDERR_FILENO) == 0) return note("[{}/{}] {}", done, total, what);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start_;
  const auto seconds = std::lround(elapsed.count() / done * (total - done));
  const std::string line =
      fmt::format("[{}/{}] {}:{:02} left  {}", done, total, seconds / 60, seconds % 60, what);
  // A line that wrapped could not be drawn over.
  winsize window{};
  ioctl(STDERR_FILENO, TIOCGWINSZ, &window);
  const std::size_t width = window.ws_col > 20 ? window.ws_col - 1 : terminal_width;
  // The cursor returns to the margin, so that a warning overwrites the line and does not join it.
  std::fputs(("\033[K" + cut_to(printable(line), width) + "\r").c_str(), stderr);
  is_drawn_ = true;
}

std::string counted(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string show_time(std::optional<double> time_us) {
  return time_us ? fmt::format("{:.2f} us", *time_us) : "-";
}

std::string show_rate(std::optional<double> tflops) { return tflops ? fmt::format("{:.1f}", *tflops) : "-"; }

std::string show_margin(std::optional<double> margin) {
  return margin ? fmt::format("{:+.1f}%", 100 * *margin) : "-";
}

}  // namespace kiln::cli
