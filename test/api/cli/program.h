// Runs the real `kiln` program, in a folder and with a cache of its own.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln {

struct Outcome {
  int status;
  std::string out;
  std::string err;
};

class Program {
 public:
  Program();
  ~Program();

  std::string path(std::string_view name) const { return folder_ + "/" + std::string(name); }
  std::string cache() const { return path("cache"); }
  // Returns its path.
  std::string write(std::string_view name, std::string_view text) const;

  // KILN_CACHE_DIR is cache(), and Kiln's other variables are unset.
  Outcome kiln(const std::vector<std::string>& arguments) const;

 private:
  std::string folder_;
};

}  // namespace kiln
