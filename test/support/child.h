// Runs part of a test in another process.
#pragma once

#include <sys/types.h>

#include <functional>

namespace kiln {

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
