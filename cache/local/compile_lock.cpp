// Lets one process compile a kernel while the others wait for it.
#include "cache/local/compile_lock.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <thread>
#include <utility>

namespace kiln {
namespace {

// These locks belong to the open file and not to the process, so they also keep threads apart.
bool set_lock(int descriptor, short type, off_t first, off_t bytes) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = first, .l_len = bytes
  };
  return fcntl(descriptor, F_OFD_SETLK, &range) == 0;
}

}  // namespace

CompileLock::CompileLock(const std::string& path, const Key& key, std::chrono::milliseconds patience)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
  using namespace std::chrono_literals;
  if (descriptor_ < 0) return;
  const auto deadline = std::chrono::steady_clock::now() + patience;
  const auto byte = static_cast<off_t>((key.high ^ key.low) >> 2);
  // The call that waits has no deadline, and a library may not use signals to give it one.
  for (auto pause = 1ms; !set_lock(descriptor_, F_WRLCK, byte, 1); pause = std::min(2 * pause, 16ms)) {
    const bool taken = errno == EAGAIN || errno == EACCES || errno == EINTR;
    if (!taken || std::chrono::steady_clock::now() >= deadline) {
      close(std::exchange(descriptor_, -1));
      return;
    }
    std::this_thread::sleep_for(pause);
  }
}

CompileLock::CompileLock(CompileLock&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}

CompileLock& CompileLock::operator=(CompileLock&& other) noexcept {
  CompileLock taken(std::move(other));
  std::swap(descriptor_, taken.descriptor_);
  return *this;
}

CompileLock::~CompileLock() {
  if (descriptor_ < 0) return;
  // Closing is not enough: a child forked in the meantime shares the open file.
  set_lock(descriptor_, F_UNLCK, 0, 0);
  close(descriptor_);
}

}  // namespace kiln
