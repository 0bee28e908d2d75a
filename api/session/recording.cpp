// Writes and reads recordings.
#include "api/session/recording.h"

#include <fcntl.h>
#include <llvm/ADT/StringRef.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "cache/local/folder.h"
#include "jit/graph/json.h"
#include "jit/graph/json_field.h"
#include "jit/support/file.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

constexpr std::size_t max_recording_bytes = 64 << 20;

// Absolute, because the process may change its folder later.
std::string path_from_environment() {
  return resolve_path(llvm::StringRef(std::getenv("KILN_RECORD")).str());
}

// Its sizes are an end of the bucket and not those that were met, so all processes write the same line.
std::string line_for(const Request& request, BucketId bucket) {
  Graph graph = request.graph();
  DimValues& dims = GraphAccess::def(graph).dims;
  dims.clear();
  for (const Request::Bucketed& axis : request.bucketed()) {
    const SizeRange range = request.ranges(bucket)[axis.size];
    dims[request.size_name(axis.size)] = {range.most == max_extent ? range.least : range.most};
  }
  std::string line = graph.to_json();
  std::erase(line, '\n');
  return line + '\n';
}

// One write, so that the lines of several processes never mix. Returns errno.
int append(const std::string& path, std::string_view line) {
  // A pipe that nobody reads must not stop the job.
  const int file = open(path.c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
  if (file < 0) return errno;
  const ssize_t written = write(file, line.data(), line.size());
  const int error = written < 0 ? errno : written < std::ssize(line) ? ENOSPC : 0;
  return close(file) != 0 && error == 0 ? errno : error;
}

// Nothing if the line is not JSON, as when its writer was killed or the disk was full.
std::optional<JsonField> parse_line(std::string_view line) {
  try {
    return JsonField::parse(line);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// It has several lines, and one of the first is a whole graph.
bool is_recording(llvm::StringRef text) {
  const auto [first, rest] = text.ltrim().split('\n');
  if (rest.ltrim().empty()) return false;
  const llvm::StringRef second = rest.split('\n').first;
  return parse_line(first) || (second.contains("\"inputs\"") && parse_line(second));
}

}  // namespace

Recording::Recording(Logger log) : log_(std::move(log)), path_(path_from_environment()) {}

void Recording::add(const Request& request, Values symbols) {
  // A graph file cannot name a plan.
  if (path_.empty() || !request.forced_name().empty()) return;
  const BucketId bucket = request.bucket(symbols);
  const std::lock_guard lock(mutex_);
  if (!written_.emplace(request.problem_key(), bucket).second) return;
  const int error = append(path_, line_for(request, bucket));
  if (error != 0 && !std::exchange(warned_, true)) {
    log_(LogLevel::warning, "KILN_RECORD: cannot write to {}: {}", printable(path_),
         std::generic_category().message(error));
  }
}

std::vector<Graph> read_graphs(const std::string& path, const Logger& log) {
  const std::string text = read_file(path, max_recording_bytes);
  if (!is_recording(text)) return {graph_in_file(text, path)};
  if (text.size() > max_recording_bytes) {
    fail(ErrorCode::invalid_argument,
         "{}: the recording is over the limit of {} MiB; drop its repeated lines with `sort -u`",
         printable(path), max_recording_bytes >> 20);
  }
  std::vector<Graph> graphs;
  std::set<std::string_view> seen;
  int number = 1;
  for (llvm::StringRef rest = text; !rest.empty(); rest = rest.split('\n').second, ++number) {
    const std::string_view line = rest.split('\n').first.trim();
    if (line.empty() || !seen.insert(line).second) continue;
    if (parse_line(line)) {
      graphs.push_back(Graph::from_json(line, fmt::format("{}:{}", path, number)));
    } else {
      log(LogLevel::warning, "{}:{}: the line is not whole JSON, and is skipped", printable(path), number);
    }
  }
  return graphs;
}

}  // namespace kiln
