// Both ends of the connection to a helper process: one socket, which is the helper's standard input.
#include "jit/support/process.h"

#include <fcntl.h>
#include <llvm/ADT/StringRef.h>
#include <poll.h>
#include <pthread.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cinttypes>
#include <condition_variable>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <set>
#include <system_error>
#include <thread>
#include <utility>

#include "jit/support/fail.h"
#include "jit/support/text.h"

namespace kiln {
namespace {

using SteadyClock = std::chrono::steady_clock;
using Deadline = SteadyClock::time_point;
using Cause = HelperFailure::Cause;

// A compiler holds some 200 MB, and starts again in a small part of one compile's time.
constexpr std::chrono::seconds idle_lifetime(30);

// Whether the socket has one of these events, or has been closed, by the deadline.
bool await(int socket, short events, Deadline deadline) {
  for (;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - SteadyClock::now()).count();
    pollfd wanted{.fd = socket, .events = events};
    const int ready = poll(&wanted, 1, static_cast<int>(std::clamp<std::int64_t>(left, 0, 60'000)));
    if (ready > 0) return true;
    if (ready == 0 && left <= 0) return false;
  }
}

// A message is a count of fields, and then each field's length and bytes. Its calls return false if the other
// end has gone or the deadline has passed.
class Connection {
 public:
  explicit Connection(int socket, Deadline deadline = Deadline::max())
      : socket_(socket), deadline_(deadline) {}

  bool write(const Message& message) const {
    std::string bytes;
    const auto append = [&](std::uint32_t size) {
      bytes.append(reinterpret_cast<char*>(&size), sizeof size);
    };
    append(message.size());
    for (const std::string& field : message) {
      append(field.size());
      bytes += field;
    }
    return transfer(send, POLLOUT, bytes.data(), bytes.size());
  }

  bool read(Message& message) const {
    std::uint32_t count = 0;
    if (!transfer(recv, POLLIN, &count, sizeof count)) return false;
    message.clear();
    for (std::uint32_t size = 0; message.size() < count;) {
      if (!transfer(recv, POLLIN, &size, sizeof size)) return false;
      if (!transfer(recv, POLLIN, message.emplace_back(size, '\0').data(), size)) return false;
    }
    return true;
  }

 private:
  bool transfer(auto* move, short event, void* data, std::size_t size) const {
    for (std::size_t done = 0; done < size;) {
      const ssize_t moved =
          move(socket_, static_cast<char*>(data) + done, size - done, MSG_NOSIGNAL | MSG_DONTWAIT);
      if (moved > 0) {
        done += moved;
      } else if (moved == 0 || (errno != EAGAIN && errno != EINTR) || !await(socket_, event, deadline_)) {
        return false;
      }
    }
    return true;
  }

  int socket_;
  Deadline deadline_;
};

// A helper ends when the last copy of the host's socket closes, so a forked child must close its copies.
class HelperSockets {
 public:
  // Never destroyed: other threads may use helpers while the process exits.
  static HelperSockets& all() {
    static HelperSockets& sockets = *new HelperSockets;
    return sockets;
  }

  // Both are -1, with errno set, if there are none to be had.
  std::array<int, 2> open_pair() {
    const std::lock_guard lock(mutex_);
    std::array<int, 2> first, ends;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, first.data()) != 0) return {-1, -1};
    // A host that has closed a standard descriptor may still write to it, or put a file in its place.
    for (const int end : {0, 1}) ends[end] = fcntl(first[end], F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    for (const int socket : first) ::close(socket);
    if (ends[0] < 0 || ends[1] < 0) {
      ::close(std::max(ends[0], ends[1]));
      errno = EMFILE;
      return {-1, -1};
    }
    open_.insert(ends.begin(), ends.end());
    return ends;
  }

  void close(int socket) {
    const std::lock_guard lock(mutex_);
    if (open_.erase(socket) != 0) ::close(socket);
  }

 private:
  HelperSockets() {
    pthread_atfork([] { all().mutex_.lock(); }, [] { all().mutex_.unlock(); },
                   [] {
                     for (const int socket : all().open_) ::close(socket);
                     all().open_.clear();
                     all().mutex_.unlock();
                   });
  }

  std::mutex mutex_;
  std::set<int> open_;
};

// Of the library or program that holds this code. The loader's own record of it may be a relative path.
std::filesystem::path own_folder() {
  const auto here = reinterpret_cast<std::uintptr_t>(&own_folder);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t first = 0, end = 0;
    const std::size_t path = line.find('/');
    if (std::sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR, &first, &end) == 2 && first <= here &&
        here < end && path != std::string::npos)
      return std::filesystem::path(line.substr(path)).parent_path();
  }
  throw HelperFailure(Cause::not_started, "/proc/self/maps does not say where Kiln is; set KILN_LIBEXEC");
}

std::string find_helper(const std::string& name) {
  std::vector<std::filesystem::path> folders;
  if (const char* given = std::getenv("KILN_LIBEXEC"); given != nullptr && *given != '\0') {
    folders = {given};
  } else {
    const std::filesystem::path own = own_folder();
    folders = {own / "libexec", own.parent_path() / "libexec"};
    // As in lib/x86_64-linux-gnu.
    if (own.parent_path().filename() == "lib") folders.push_back(own.parent_path().parent_path() / "libexec");
  }
  for (const std::filesystem::path& folder : folders) {
    if (access((folder / name).c_str(), F_OK) == 0) return folder / name;
  }
  throw HelperFailure(
      Cause::not_started,
      fmt::format("Kiln's helper program {} is not in {}; copy the libexec folder along with "
                  "Kiln, or set KILN_LIBEXEC to it",
                  name, join(folders, " or ", [](auto& each) { return printable(each.string()); })));
}

// Returns an error number. The helper gets a process group of its own and blocks every signal, so neither
// Ctrl-C nor a service manager's SIGTERM ends work that the host means to finish.
int spawn_detached(std::string program, int socket) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, socket, STDIN_FILENO);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
  posix_spawn_file_actions_adddup2(&files, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigfillset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETPGROUP);

  pid_t child = 0;
  const std::array<char*, 2> arguments{program.data(), nullptr};
  const int error = posix_spawn(&child, program.c_str(), &files, &attributes, arguments.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  // This child forks and exits. ECHILD means that the host has reaped it, or ignores SIGCHLD.
  while (error == 0 && waitpid(child, nullptr, 0) < 0 && errno == EINTR) continue;
  return error;
}

// As the first process of a container does.
bool adopts_orphans() {
  int is_subreaper = 0;
  return getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper != 0);
}

// The host's pipes, sockets and locks must close when the host closes them.
void close_inherited_descriptors() {
  std::vector<int> descriptors;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored))
    descriptors.push_back(std::stoi(entry.path().filename()));
  for (const int descriptor : descriptors) {
    if (descriptor > STDERR_FILENO) close(descriptor);
  }
}

// A reply's last field is empty, or else the code of the Error whose message is its first.
Message reply_to(const Message& request, const std::function<Message(const Message&)>& handler) {
  try {
    Message reply = handler(request);
    reply.emplace_back();
    return reply;
  } catch (const Error& error) {
    return {error.what(), std::to_string(static_cast<int>(error.code()))};
  }
}

}  // namespace

std::chrono::milliseconds timeout_setting(const char* variable, std::chrono::seconds otherwise) {
  const char* text = std::getenv(variable);
  if (text == nullptr || *text == '\0') return otherwise;
  double seconds = 0;
  if (llvm::StringRef(text).trim().getAsDouble(seconds) || !(seconds > 0 && seconds <= 1e6)) {
    fail(ErrorCode::invalid_argument, "{} is {}, but must be a number of seconds, above 0 and up to 1000000",
         variable, quote(text));
  }
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

HelperProcess::HelperProcess(std::string name) : name_(std::move(name)) {
  const std::string program = find_helper(name_);
  const auto [ours, theirs] = HelperSockets::all().open_pair();
  const int error = ours < 0 ? errno : spawn_detached(program, theirs);
  HelperSockets::all().close(theirs);
  Message greeting;
  if (error != 0 || !Connection(ours, SteadyClock::now() + std::chrono::minutes(1)).read(greeting)) {
    HelperSockets::all().close(ours);
    const std::string reason = error != 0 ? std::generic_category().message(error) : "run it to see why";
    throw HelperFailure(Cause::not_started, fmt::format("{} did not start: {}", printable(program), reason));
  }
  socket_ = ours;
  process_ = std::stoi(greeting.at(0));
}

HelperProcess::~HelperProcess() {
  shutdown(socket_, SHUT_WR);
  // Its end closes as it exits, so whatever it held, a GPU perhaps, is free when this returns.
  Message unread;
  const Deadline deadline = SteadyClock::now() + std::chrono::seconds(5);
  while (Connection(socket_, deadline).read(unread)) continue;
  if (adopts_orphans() && has_ended()) waitpid(process_, nullptr, 0);
  HelperSockets::all().close(socket_);
}

bool HelperProcess::has_ended() const { return await(socket_, POLLIN, SteadyClock::now()); }

Message HelperProcess::call(const Message& request, std::chrono::milliseconds timeout) {
  const Deadline deadline = SteadyClock::now() + timeout;
  const Connection connection(socket_, deadline);
  Message reply;
  if (!connection.write(request) || !connection.read(reply)) {
    if (SteadyClock::now() < deadline)
      throw HelperFailure(Cause::crashed, fmt::format("{} crashed or was killed", name_));
    throw HelperFailure(Cause::timed_out, fmt::format("{} did not finish in {} s", name_,
                                                      static_cast<double>(timeout.count()) / 1e3));
  }
  if (!reply.back().empty()) throw Error(static_cast<ErrorCode>(std::stoi(reply.back())), reply.front());
  reply.pop_back();
  return reply;
}

void serve_host(const std::function<Message(const Message&)>& handler) {
  int type = 0;
  socklen_t size = sizeof type;
  if (getsockopt(STDIN_FILENO, SOL_SOCKET, SO_TYPE, &type, &size) != 0) {
    std::fputs("Kiln starts this program by itself, and it has no other use.\n", stderr);
    _exit(2);
  }
  close_inherited_descriptors();
  if (fork() != 0) _exit(0);

  const Connection host(STDIN_FILENO);
  std::mutex mutex;
  std::condition_variable arrived;
  std::optional<Message> pending;
  // A thread of its own reads, so that the host's end is seen in the middle of a job.
  std::thread([&] {
    for (Message request; host.read(request); arrived.notify_one()) {
      const std::lock_guard lock(mutex);
      pending = request;
    }
    _exit(0);
  }).detach();

  for (Message reply{std::to_string(getpid())}; host.write(reply);) {
    std::unique_lock lock(mutex);
    if (!arrived.wait_for(lock, idle_lifetime, [&] { return pending.has_value(); })) break;
    const Message request = *std::exchange(pending, std::nullopt);
    lock.unlock();
    reply = reply_to(request, handler);
  }
  _exit(0);
}

}  // namespace kiln
