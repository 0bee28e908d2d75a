// The cache folder: its files, their owners, and the locks on compiling.
#include "cache/local/folder.h"

#include <fcntl.h>
#include <llvm/ADT/SmallString.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <ctime>
#include <thread>
#include <utility>

#include "jit/support/fail.h"

namespace kiln {
namespace {

// These locks belong to the open file and not to the process, so they also keep threads apart.
bool set_lock(int descriptor, short type, off_t first, off_t bytes) {
  struct flock range {
    .l_type = type, .l_whence = SEEK_SET, .l_start = first, .l_len = bytes
  };
  return fcntl(descriptor, F_OFD_SETLK, &range) == 0;
}

namespace fs = llvm::sys::fs;
namespace paths = llvm::sys::path;
using PathBuffer = llvm::SmallString<256>;

constexpr const char* journal_suffix = "-journal";

// A folder that is yet to be made will be on its parent's file system.
bool is_on_network(llvm::StringRef path) {
  struct statfs status {};
  while (!path.empty() && statfs(path.str().c_str(), &status) != 0) path = paths::parent_path(path);
  return !path.empty() && !is_local_file_system(static_cast<std::uint32_t>(status.f_type));
}

// In a setgid folder that its group can write, gives the group what the owner has, whatever the umask is.
void share_with_group(const std::string& path) {
  constexpr mode_t teamwork = S_ISGID | S_IWGRP;
  struct stat file {};
  struct stat parent {};
  if (stat(paths::parent_path(path).str().c_str(), &parent) != 0 || (parent.st_mode & teamwork) != teamwork)
    return;
  if (lstat(path.c_str(), &file) != 0 || S_ISLNK(file.st_mode)) return;
  const mode_t shared = file.st_mode | (file.st_mode & S_IRWXU) >> 3;
  if (shared != file.st_mode) chmod(path.c_str(), shared);
}

}  // namespace

bool is_local_file_system(std::uint32_t type) {
  constexpr std::uint32_t local[] = {
      0xef53,      // ext2, ext3, ext4
      0x58465342,  // XFS
      0x9123683e,  // Btrfs
      0x2fc12fc1,  // ZFS
      0xca451a4e,  // bcachefs
      0xf2f52010,  // F2FS
      0x3153464a,  // JFS
      0x52654973,  // ReiserFS
      0x01021994,  // tmpfs
      0x858458f6,  // ramfs
      0x794c7630,  // overlayfs
      0x61756673,  // aufs
      0x73717368,  // SquashFS
      0xe0f5e1e2,  // EROFS
      0xf15f,      // eCryptfs
      0x4d44,      // FAT
      0x2011bab0,  // exFAT
      0x7366746e,  // NTFS
  };
  return std::count(std::begin(local), std::end(local), type) > 0;
}

std::error_code create_folders(const std::string& path, unsigned mode) {
  if (fs::exists(path)) return {};
  if (const std::error_code error = create_folders(paths::parent_path(path).str(), mode)) return error;
  if (mkdir(path.c_str(), mode) != 0 && errno != EEXIST) return {errno, std::generic_category()};
  share_with_group(path);
  return {};
}

CompileLock::CompileLock(const std::string& path, const Key& key, std::chrono::milliseconds timeout)
    : descriptor_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666)) {
  using namespace std::chrono_literals;
  if (descriptor_ < 0) return;
  share_with_group(path);
  const auto deadline = std::chrono::steady_clock::now() + timeout;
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

std::string resolve_path(const std::string& path) {
  PathBuffer resolved;
  // No shell expands "~" in a container's or a service's environment.
  fs::expand_tilde(path, resolved);
  if (resolved.empty() || fs::make_absolute(resolved)) return {};
  paths::remove_dots(resolved);
  return std::string(resolved);
}

Folder::Folder(const std::string& path, bool trust_others)
    : path_(resolve_path(path)),
      database_(path_.empty() ? "" : path_ + "/kiln.db"),
      trust_others_(trust_others) {}

bool Folder::is_shared() const {
  return !path_.empty() && (is_on_network(path_) || fs::is_directory(bundles_path() + "/plans"));
}

Folder Folder::on_this_host(const std::string& temporary) const {
  // Clusters often point TMPDIR at shared scratch space, and hosts without a disk mount /tmp too.
  for (const std::string& root : {resolve_path(temporary), std::string("/tmp"), std::string("/dev/shm")}) {
    if (root.empty() || !fs::is_directory(root) || !fs::can_write(root) || is_on_network(root)) continue;
    return {fmt::format("{}/kiln-{}/{}", root, geteuid(), hash_fields({path_}).hex()), false};
  }
  return {"", false};
}

std::optional<FileId> Folder::database_id() const {
  struct stat status {};
  if (stat(database_.c_str(), &status) != 0) {
    if (errno == ENOENT || errno == ENOTDIR) return std::nullopt;
    fail(ErrorCode::storage, "{}", std::generic_category().message(errno));
  }
  if (!S_ISREG(status.st_mode)) fail(ErrorCode::storage, "it is not a regular file");
  return FileId{status.st_dev, status.st_ino};
}

void Folder::create() const {
  if (path_.empty()) fail(ErrorCode::storage, "there is no cache folder; set KILN_CACHE_DIR");
  if (const std::error_code error = create_folders(path_, S_IRWXU)) {
    fail(ErrorCode::storage, "its folder cannot be created: {}", error.message());
  }
  if (!fs::is_directory(path_)) fail(ErrorCode::storage, "{} is not a folder", path_);
}

// SQLite gives a journal the mode of its database.
void Folder::share_database() const { share_with_group(database_); }

void Folder::check_owner(const std::string& path) const {
  struct stat file {};
  struct stat parent {};
  if (trust_others_ || lstat(path.c_str(), &file) != 0 || file.st_uid == 0 || file.st_uid == geteuid())
    return;
  if (stat(paths::parent_path(path).str().c_str(), &parent) != 0 || (parent.st_mode & S_IWOTH) == 0) return;
  fail(ErrorCode::storage,
       "{} belongs to user {} and lies in a folder that everyone can write; choose another folder, or set "
       "KILN_CACHE_TRUST=everyone to run other users' kernels",
       path, file.st_uid);
}

void Folder::check_owners_up_from(const std::string& path) const {
  bool is_resolved = false;
  for (llvm::StringRef part = path; !part.empty(); part = paths::parent_path(part)) {
    check_owner(part.str());
    // Clusters often link ~/.cache to a scratch folder, so the way to where a link leads counts too.
    PathBuffer real;
    if (is_resolved || fs::real_path(part, real)) continue;
    is_resolved = true;
    if (real != part) check_owners_up_from(std::string(real));
  }
}

void Folder::check_journal_owner() const { check_owner(database_ + journal_suffix); }

CompileLock Folder::lock(const Key& key, std::chrono::milliseconds timeout) const {
  const std::string path = path_ + "/kiln.lock";
  try {
    create();
    check_owners_up_from(path);
  } catch (const Error&) {
    return {};
  }
  return {path, key, timeout};
}

std::optional<std::string> Folder::set_aside(FileId damaged) const {
  // Of several processes that meet the damage, only the first may rename: the next would move a new file.
  const CompileLock first = lock(Key{}, std::chrono::seconds(1));
  if (database_id() != damaged) return std::nullopt;
  std::string aside = fmt::format("{}.damaged-{}-{}", database_, std::time(nullptr), damaged.inode);
  // There is seldom a journal. One that is there belongs with this file and not with its successor.
  static_cast<void>(fs::rename(database_ + journal_suffix, aside + journal_suffix));
  if (const std::error_code error = fs::rename(database_, aside)) {
    fail(ErrorCode::storage, "it is damaged, and cannot be set aside: {}", error.message());
  }
  return aside;
}

}  // namespace kiln
