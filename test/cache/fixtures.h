// What the store's tests share: sample records, a scratch cache, and child processes.
#pragma once

#include <sys/types.h>

#include <functional>
#include <string>
#include <vector>

#include "cache/store.h"

namespace kiln {

Key numbered_key(int number);
// Has every kind of slot. Its first kernel is shared by all samples, and its second is its own.
PlanRecord sample_plan(int number, std::size_t cubin_bytes = 6000);
Timing sample_timing(const PlanRecord& plan, const std::string& sizes, double time_us);

std::string file_bytes(const std::string& path);
void set_file_bytes(const std::string& path, const std::string& bytes);
std::vector<PlanSummary> all_plans(Store& store);
bool mentions(const std::string& text, const std::string& part);

// A cache folder that does not exist yet, in a temporary one, and the warnings of the stores opened on it.
struct ScratchCache {
  ScratchCache();
  ScratchCache(const ScratchCache&) = delete;
  ~ScratchCache();

  Store open(const StoreOptions& options = {});
  // Stores the samples 0 to count - 1.
  void fill(int count);
  // Goes to the file behind Kiln's back.
  void run_sql(const std::string& statements) const;
  std::int64_t ask_sql(const char* statement) const;
  std::vector<std::string> files() const;
  bool warned_once(const std::string& about) const;

  std::string root;
  std::string folder;
  std::string database;
  std::vector<std::string> warnings;
};

// A forked process, which is killed if it outlives this object.
class Child {
 public:
  // The child's failed checks, and an exception from `body`, make it fail.
  explicit Child(const std::function<void()>& body);
  Child(const Child&) = delete;
  ~Child();

  bool succeeds();
  void kill();
  // Returns once the child has stopped itself with SIGSTOP.
  void wait_until_stopped() const;
  void resume() const;

 private:
  pid_t process_;
};

// For a child: root passes every check of permissions, so it becomes another user. Others stay as they are.
void drop_privileges(uid_t user = 60001);

}  // namespace kiln
