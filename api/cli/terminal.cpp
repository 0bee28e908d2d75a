// Text for people.
#include "api/cli/terminal.h"

#include <llvm/ADT/StringRef.h>
#include <llvm/Support/Unicode.h>

#include <algorithm>

#include "jit/support/text.h"

namespace kiln::cli {
namespace {

std::size_t width_of(const std::string& cell) {
  const int columns = llvm::sys::unicode::columnWidthUTF8(cell);
  return columns < 0 ? cell.size() : columns;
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

void print_table(Table rows, std::FILE* stream) {
  std::vector<std::size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], width_of(row[column]));
    }
  }
  for (const std::vector<std::string>& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      line.append(row[column]).append(widths[column] - width_of(row[column]) + 2, ' ');
    }
    print_line(llvm::StringRef(line).rtrim(' '), stream);
  }
}

void print_plans(const std::vector<PlanInfo>& plans) {
  Table rows{{"KEY", "GRAPH", "SIZES", "GPU", "TIME", "TFLOP/S", "MARGIN", "PLAN"}};
  for (const PlanInfo& plan : plans) {
    rows.push_back({plan.key.substr(0, shown_key_digits), plan.name, plan.sizes.empty() ? "-" : plan.sizes,
                    plan.gpu, show_time(plan.time_us), show_rate(plan.tflops), show_margin(plan.margin),
                    plan.plan + (plan.pinned ? " (pinned)" : "") + (plan.stale ? " (stale)" : "")});
  }
  print_table(std::move(rows));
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
