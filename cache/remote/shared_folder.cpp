// The bundles in a cache folder that several hosts share.
#include "cache/remote/shared_folder.h"

#include <fcntl.h>
#include <llvm/Support/Errno.h>
#include <llvm/Support/FileSystem.h>
#include <llvm/Support/Path.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>

#include "cache/format/bundle.h"
#include "cache/local/eviction.h"
#include "jit/support/fail.h"
#include "jit/support/file.h"

namespace kiln {
namespace {

namespace fs = llvm::sys::fs;

// Far more than one plan takes. A longer file is cut short, and so reads as damaged.
constexpr std::size_t max_bundle_bytes = 1 << 30;

// Far longer than a write takes, and than the clocks of two hosts differ.
constexpr std::chrono::seconds draft_lifetime = std::chrono::hours(24);

// NFS calls a file stale that another host has removed.
bool is_gone(std::error_code error) { return error.value() == ENOENT || error.value() == ESTALE; }

void check(std::error_code error, std::string_view verb, const std::string& path) {
  if (error) fail(ErrorCode::storage, "cannot {} {}: {}", verb, path, error.message());
}

}  // namespace

std::string SharedFolder::path_of(Kind kind, const Key& key) const {
  return fmt::format("{}/{}/{}{}", root_, name_of(kind), key.hex(), bundle_extension);
}

bool SharedFolder::has(Kind kind, const Key& key) { return fs::is_regular_file(path_of(kind, key)); }

std::optional<std::string> SharedFolder::get(Kind kind, const Key& key) {
  if (!has(kind, key)) return std::nullopt;
  const std::string path = path_of(kind, key);
  folder_.check_owners_up_from(path);
  try {
    return read_file(path, max_bundle_bytes);
  } catch (const Error& error) {
    // Another host may have removed it just now.
    if (!has(kind, key)) return std::nullopt;
    fail(ErrorCode::storage, "{}", error.what());
  }
}

void SharedFolder::put(Kind kind, const Key& key, std::string_view bundle) {
  const std::string path = path_of(kind, key);
  check(create_folders(folder_.path(), S_IRWXU), "create", folder_.path());
  // The folder of plans is what marks the cache as shared, so it is always made.
  for (const Kind each : {Kind::plans, kind}) {
    const std::string parent = fmt::format("{}/{}", root_, name_of(each));
    check(create_folders(parent, ACCESSPERMS), "create", parent);
    folder_.check_owners_up_from(parent);
  }
  publish_file(path, [&](int descriptor, const std::string& /*draft*/) {
    // LLVM's streams would bring the terminal library into libkiln.so.
    for (std::string_view rest = bundle; !rest.empty();) {
      const ssize_t written = llvm::sys::RetryAfterSignal(-1, ::write, descriptor, rest.data(), rest.size());
      if (written < 0) check({errno, std::generic_category()}, "write", path);
      rest.remove_prefix(written);
    }
  });
}

void SharedFolder::for_each(Kind kind, const std::function<void(const File&)>& visit) const {
  const std::string parent = fmt::format("{}/{}", root_, name_of(kind));
  std::error_code error;
  for (std::filesystem::directory_iterator file(parent, error), end; !error && file != end;
       file.increment(error)) {
    const std::string& path = file->path().native();
    struct stat status {};
    const std::optional<Key> key = Key::from_hex(llvm::sys::path::filename(path).split('.').first);
    if (!key || stat(path.c_str(), &status) != 0) continue;
    if (path == path_of(kind, *key)) {
      visit({*key, status.st_size, status.st_mtime});
    } else if (path.starts_with(path_of(kind, *key) + ".draft-") &&
               status.st_mtime < since_1970() - draft_lifetime.count()) {
      unlink(path.c_str());
    }
  }
  if (!is_gone(error)) check(error, "list", parent);
}

bool SharedFolder::erase(Kind kind, const Key& key) const {
  const std::string path = path_of(kind, key);
  const std::error_code error = fs::remove(path, /*IgnoreNonExisting=*/false);
  if (is_gone(error)) return false;
  check(error, "remove", path);
  return true;
}

std::int64_t SharedFolder::evict(std::int64_t max_bytes, const std::function<bool(const Key&)>& keeps) const {
  std::vector<File> files;
  std::int64_t bytes = 0;
  for_each(Kind::plans, [&](const File& file) { bytes += files.emplace_back(file).bytes; });
  if (bytes <= max_bytes) return 0;
  std::sort(files.begin(), files.end(),
            [](const File& a, const File& b) { return a.last_used < b.last_used; });
  std::int64_t last_use = 0;
  for (const File& file : files) {
    if (bytes <= low_water(max_bytes)) break;
    if (keeps(file.key)) continue;
    erase(Kind::plans, file.key);
    bytes -= file.bytes;
    last_use = file.last_used;
  }
  return last_use;
}

void SharedFolder::record_use(const Key& plan) const {
  utimensat(AT_FDCWD, path_of(Kind::plans, plan).c_str(), nullptr, 0);
}

}  // namespace kiln
