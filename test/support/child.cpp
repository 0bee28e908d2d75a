// Forks, signals and awaits child processes.
#include "test/support/child.h"

#include <doctest/doctest.h>
#include <grp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <utility>

namespace kiln {

Child::Child(const std::function<void()>& body) {
  std::fflush(nullptr);
  process_ = fork();
  REQUIRE(process_ >= 0);
  if (process_ > 0) return;
  alarm(120);  // a child that hangs fails
  // Outside a test, doctest hands each failed check to this.
  doctest::is_running_in_test = false;
  doctest::Context context;
  context.setAsDefaultForAssertsOutOfTestCases();
  context.setAssertHandler([](const doctest::AssertData& check) {
    std::fprintf(stderr, "%s:%d: failed in a child: %s\n", check.m_file, check.m_line, check.m_expr);
    _exit(1);
  });
  try {
    body();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "thrown in a child: %s\n", error.what());
    _exit(1);
  }
  _exit(0);
}

Child::~Child() { kill(); }

bool Child::succeeds() {
  int status = -1;
  waitpid(std::exchange(process_, 0), &status, 0);
  return status == 0;
}

void Child::kill() {
  if (process_ == 0) return;
  ::kill(process_, SIGKILL);
  succeeds();
}

void Child::wait_until_stopped() const {
  siginfo_t change{};
  waitid(P_PID, process_, &change, WSTOPPED | WEXITED | WNOWAIT);
  REQUIRE(change.si_code == CLD_STOPPED);
}

void Child::resume() const { ::kill(process_, SIGCONT); }

void drop_privileges(uid_t user) {
  if (geteuid() != 0) return;
  REQUIRE(setgroups(0, nullptr) == 0);
  REQUIRE(setgid(user) == 0);
  REQUIRE(setuid(user) == 0);
}

}  // namespace kiln
