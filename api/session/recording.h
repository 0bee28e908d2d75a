// The problems that a live process meets, as a file with one graph on each line.
#pragma once

#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "api/session/request.h"
#include "jit/support/logger.h"

namespace kiln {

// Safe to share between threads. Many processes may append to one file.
class Recording {
 public:
  // Appends to the file that KILN_RECORD names, if there is one.
  explicit Recording(Logger log);

  // Writes each bucket of a problem once. Trouble with the file is one warning.
  void add(const Request& request, Values symbols);

 private:
  const Logger log_;
  const std::string path_;
  std::mutex mutex_;
  std::set<std::pair<Key, BucketId>> written_;
  bool warned_ = false;
};

// The graphs of a recording, or the one of a graph file.
std::vector<Graph> read_graphs(const std::string& path, const Logger& log);

}  // namespace kiln
