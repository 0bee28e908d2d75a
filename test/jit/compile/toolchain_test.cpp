// The search for NVRTC, and what the compiler's helper processes do to their host: nothing.
#include "jit/compile/toolchain.h"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "jit/support/format.h"
#include "jit/support/libraries.h"
#include "jit/support/process.h"
#include "test/support/child.h"
#include "test/support/rejection.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;

bool compiles_a_kernel() {
  const char* text = "extern \"C\" __global__ void probe(int* out) { *out = 1; }";
  return run_nvrtc("probe.cu", text, Arch::sm80, CompileTo::cubin).code.starts_with("\177ELF");
}

// The preprocessor has 10^12 macros to expand, to nothing.
void compile_for_ever() {
  std::string text = "#define M0\n";
  for (int level = 1; level <= 12; ++level)
    text += fmt::format("#define M{0} M{1} M{1} M{1} M{1} M{1} M{1} M{1} M{1} M{1} M{1}\n", level, level - 1);
  run_nvrtc("endless.cu", text + "M12\n", Arch::sm80, CompileTo::cubin);
}

// Makes the helpers of this process and of its children its own children, so that it can watch them.
void adopt_helpers() { REQUIRE(prctl(PR_SET_CHILD_SUBREAPER, 1) == 0); }

std::vector<pid_t> adopted_helpers() {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    pid_t process = 0, parent = 0;
    std::string name, state;
    std::ifstream(entry.path() / "stat") >> process >> name >> state >> parent;
    if (parent == getpid() && name == "(kiln-compiler)" && !entry.is_symlink()) found.push_back(process);
  }
  return found;
}

TEST_CASE("the search for NVRTC skips missing files and explains wrong ones") {
  const std::string& path = system_nvrtc().path;
  CHECK(find_nvrtc({"/nowhere/libnvrtc.so.13", path}).path == path);
  check_rejects(ErrorCode::compiler, "set KILN_NVRTC", [] { find_nvrtc({"/nowhere/libnvrtc.so.13"}); });
  check_rejects(ErrorCode::compiler, "is not the NVRTC that Kiln needs", [] { find_nvrtc({"libm.so.6"}); });
  check_rejects(ErrorCode::compiler, "cannot be opened",
                [] { find_nvrtc({KILN_SOURCE_DIR "/CMakeLists.txt"}); });
}

TEST_CASE("the search for NVRTC matches the driver, or with none the host's wheels") {
  CHECK(Child([] {
          unsetenv("KILN_NVRTC");
          setenv("KILN_LIBRARY_PATH", "/wheel", 1);
          const auto precedes = [](int driver, const char* first, const char* second) {
            const std::vector<std::string> files = nvrtc_files(driver);
            const auto later = std::find(files.begin(), files.end(), second);
            return later != files.end() && std::find(files.begin(), later, first) != later;
          };
          CHECK(precedes(12080, "/wheel/libnvrtc.so.12", "libnvrtc.so.13"));
          CHECK(precedes(13000, "libnvrtc.so.13", "/wheel/libnvrtc.so.12"));
          CHECK(precedes(0, "/wheel/libnvrtc.so.12", "libnvrtc.so.13"));
        }).succeeds());
}

TEST_CASE("signals during a compile reach the host's handlers, which stay as they were") {
  CHECK(Child([] {
          static std::atomic<int> handled = 0;
          setpgid(0, 0);
          struct sigaction before = {}, after = {};
          before.sa_handler = [](int /*signal*/) { ++handled; };
          for (const int signal : {SIGINT, SIGTERM}) sigaction(signal, &before, nullptr);
          sigaction(SIGINT, nullptr, &before);
          std::jthread sender([](const std::stop_token& stop) {
            // To the whole group, as a terminal does.
            for (int i = 0; !stop.stop_requested(); std::this_thread::sleep_for(2ms))
              kill(0, ++i % 2 == 0 ? SIGINT : SIGTERM);
          });
          while (handled < 10) CHECK(compiles_a_kernel());
          for (const int signal : {SIGINT, SIGTERM}) {
            sigaction(signal, nullptr, &after);
            CHECK((after.sa_handler == before.sa_handler));
            CHECK(after.sa_flags == before.sa_flags);
          }
        }).succeeds());
}

TEST_CASE("a host may ignore SIGCHLD, wait for all its children, and close its standard descriptors") {
  CHECK(Child([] {
          std::signal(SIGCHLD, SIG_IGN);
          CHECK(compiles_a_kernel());
        }).succeeds());
  CHECK(Child([] {
          CHECK(compiles_a_kernel());
          CHECK(wait(nullptr) == -1);
        }).succeeds());
  CHECK(Child([] {
          for (const int standard : {0, 1, 2}) close(standard);
          CHECK(compiles_a_kernel());
          for (const int standard : {0, 1, 2}) CHECK(open("/dev/null", O_RDWR) == standard);
          CHECK(compiles_a_kernel());
        }).succeeds());
}

TEST_CASE("a helper keeps none of the host's descriptors open") {
  CHECK(Child([] {
          int ends[2];
          REQUIRE(pipe(ends) == 0);
          dup2(ends[1], STDOUT_FILENO);
          CHECK(compiles_a_kernel());
          close(ends[1]);
          close(STDOUT_FILENO);
          pollfd reader{.fd = ends[0], .events = POLLIN};
          CHECK(poll(&reader, 1, 0) == 1);
        }).succeeds());
}

TEST_CASE("a helper that is killed is replaced, with no SIGPIPE and no zombie") {
  CHECK(Child([] {
          adopt_helpers();
          std::signal(SIGPIPE, SIG_DFL);
          HelperProcess helper("kiln-compiler");
          CHECK(compiles_a_kernel());
          const std::vector<pid_t> killed = adopted_helpers();
          REQUIRE(killed.size() == 2);
          for (const pid_t process : killed) {
            siginfo_t ending{};
            kill(process, SIGKILL);
            waitid(P_PID, process, &ending, WEXITED | WNOWAIT);
          }
          check_rejects(ErrorCode::compiler, "crashed or was killed",
                        [&] { helper.call({"find nvrtc"}, 60s); });
          CHECK(compiles_a_kernel());
          // The pool's new one, and the one that `helper` still owns.
          CHECK(adopted_helpers().size() == 2);
        }).succeeds());
}

TEST_CASE("an endless compile ends at the deadline, and takes its helper with it") {
  CHECK(Child([] {
          adopt_helpers();
          system_nvrtc();
          setenv("KILN_COMPILE_TIMEOUT", "0.3", 1);
          check_rejects(ErrorCode::compiler, "did not finish in 0.3 s; KILN_COMPILE_TIMEOUT",
                        compile_for_ever);
          CHECK(adopted_helpers().empty());
          setenv("KILN_COMPILE_TIMEOUT", "soon", 1);
          check_rejects(ErrorCode::invalid_argument, "a number of seconds", compiles_a_kernel);
          unsetenv("KILN_COMPILE_TIMEOUT");
          CHECK(compiles_a_kernel());
        }).succeeds());
}

TEST_CASE("a host may fork and exit during a compile, and its helpers end though its child lives on") {
  CHECK(Child([] {
          adopt_helpers();
          int gate[2];
          REQUIRE(pipe(gate) == 0);
          CHECK(Child([&] {
                  CHECK(compiles_a_kernel());
                  std::thread(compile_for_ever).detach();
                  std::this_thread::sleep_for(100ms);
                  if (fork() != 0) std::exit(0);
                  char byte = 0;
                  close(gate[1]);
                  _exit(read(gate[0], &byte, 1) == 0 && compiles_a_kernel() ? 0 : 1);
                }).succeeds());
          const std::vector<pid_t> helpers = adopted_helpers();
          REQUIRE(helpers.size() == 1);
          CHECK(waitpid(helpers[0], nullptr, 0) == helpers[0]);
          close(gate[1]);
          for (int status = 0; wait(&status) > 0;) CHECK(status == 0);
        }).succeeds());
}

TEST_CASE("a missing helper is named, with the places where it was sought") {
  CHECK(Child([] {
          setenv("KILN_LIBEXEC", "/nowhere", 1);
          check_rejects(ErrorCode::compiler, "kiln-compiler is not in /nowhere", compiles_a_kernel);
        }).succeeds());
}

}  // namespace
}  // namespace kiln
