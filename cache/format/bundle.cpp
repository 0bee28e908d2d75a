// Opening, packing and publishing bundles.
#include "cache/format/bundle.h"

#include <llvm/ADT/ScopeExit.h>
#include <llvm/Support/FileSystem.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <random>

#include "jit/support/fail.h"

namespace kiln {
namespace {

namespace fs = llvm::sys::fs;

void with_sqlite(std::string_view verb, const std::string& name, const std::function<void()>& work) {
  const std::lock_guard lock(sql::global_mutex());
  try {
    work();
  } catch (const sql::Failure& failure) {
    fail(ErrorCode::storage, "cannot {} the bundle {}: {}", verb, name, failure.what());
  }
}

void add(sql::Connection& connection, const std::vector<Entry>& entries) {
  sql::Transaction writing(connection, true);
  migrate(connection, store_migrations(), FileKind::bundle);
  for (const Entry& entry : entries) merge(connection, entry);
  writing.commit();
}

// Opening a pipe would wait for ever, and SQLite does not say why a file cannot be opened.
sql::Connection open_file(const std::string& path) {
  fs::file_status status;
  if (const std::error_code error = fs::status(path, status))
    throw sql::Failure(sql::Failure::Kind::other, error.message());
  if (!fs::is_regular_file(status)) throw sql::Failure(sql::Failure::Kind::other, "it is not a regular file");
  return sql::Connection::immutable(path);
}

// Where a link leads need not exist yet.
std::string follow_links(std::filesystem::path path) {
  constexpr int most_links = 40;
  std::error_code error;
  for (int links = 0; links < most_links && is_symlink(path, error); ++links)
    path = path.parent_path() / read_symlink(path, error);
  return path;
}

}  // namespace

Bundle::Bundle(std::string name, std::optional<std::string_view> image, Migrations migrations)
    : name_(std::move(name)), migrations_(migrations) {
  with_sqlite("read", name_, [&] { connection_.emplace(open(image)); });
}

Bundle::Bundle(std::string name, FileKind kind) : name_(std::move(name)), kind_(kind) {
  with_sqlite("read", name_, [&] { connection_.emplace(open()); });
}

Bundle::~Bundle() { close(); }

sql::Connection Bundle::open(std::optional<std::string_view> image) const {
  sql::Connection stored = image ? sql::Connection::in_memory(*image) : open_file(name_);
  const int format = read_format(stored, migrations_, kind_);
  if (format == 0 && kind_ == FileKind::bundle)
    throw sql::Failure(sql::Failure::Kind::damaged, "it is empty");
  sql::Connection connection = format == std::ssize(migrations_)
                                   ? std::move(stored)
                                   : sql::Connection::in_memory(format == 0 ? "" : stored.image());
  migrate(connection, migrations_, kind_);
  // Nobody writes it, so one transaction serves every read, and its pages stay in memory.
  connection.run_script("BEGIN");
  return connection;
}

void Bundle::close() {
  const std::lock_guard lock(sql::global_mutex());
  connection_.reset();
}

void Bundle::mark_superseded() {
  const std::lock_guard lock(sql::global_mutex());
  is_superseded_ = true;
}

void Bundle::read(const sql::Work& work) {
  with_sqlite("read", name_, [&] {
    if (is_superseded_) return;
    if (connection_) return work(*connection_);
    sql::Connection reopened = open();
    work(reopened);
  });
}

Tally Bundle::count_entries() {
  Verification result;
  verify_file(file(), result);
  if (!result.damage.empty()) fail(ErrorCode::storage, "{}", result.damage.front());
  return result.whole;
}

std::vector<std::string> bundles_at(const std::string& path) {
  std::vector<std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator file(path, error), end; !error && file != end;
       file.increment(error)) {
    if (file->path().native().ends_with(bundle_extension)) paths.push_back(file->path());
  }
  std::sort(paths.begin(), paths.end());
  // Opening a folder with none as a bundle then gives the error.
  return paths.empty() ? std::vector{path} : paths;
}

std::string pack(const std::vector<Entry>& entries) {
  std::string image;
  with_sqlite("write", "in memory", [&] {
    sql::Connection connection = sql::Connection::in_memory({});
    // Each table and index takes a page, even if it is empty.
    connection.run_script("PRAGMA page_size = 512");
    add(connection, entries);
    image = connection.image();
  });
  return image;
}

void check_replaceable(const std::string& path) {
  fs::file_status status;
  if (fs::status(path, status) || (is_regular_file(status) && status.getSize() == 0)) return;
  try {
    Bundle existing(path);
  } catch (const Error&) {
    fail(ErrorCode::invalid_argument,
         "{} exists and is not a bundle of this Kiln; remove it, or choose another name", path);
  }
}

void write_bundle(const std::string& path, const std::function<void(const AddEntries&)>& fill,
                  const DraftObserver& observe) {
  publish_file(follow_links(path), [&](int /*descriptor*/, const std::string& draft) {
    if (observe) observe(draft);
    const AddEntries add_to_draft = [&](const std::vector<Entry>& entries) {
      with_sqlite("write", path, [&] {
        sql::Connection connection(draft, false);
        // A draft that fails is thrown away.
        connection.run_script("PRAGMA journal_mode = MEMORY; PRAGMA synchronous = OFF");
        add(connection, entries);
      });
    };
    add_to_draft({});
    fill(add_to_draft);
  });
}

void publish_file(const std::string& path, const std::function<void(int, const std::string&)>& write) {
  const auto check = [&](std::error_code error) {
    if (error) fail(ErrorCode::storage, "cannot write the bundle {}: {}", path, error.message());
  };
  // LLVM's TempFile would install signal handlers in the host, and its unique names rewrite a "%" in a path.
  std::random_device random;
  const std::string draft = fmt::format("{}.draft-{:08x}{:08x}", path, random(), random());
  int descriptor = -1;
  check(fs::openFileForWrite(draft, descriptor, fs::CD_CreateNew));
  const auto clean_up = llvm::make_scope_exit([&] {
    ::close(descriptor);
    unlink(draft.c_str());
  });
  write(descriptor, draft);
  // Some file systems have no modes.
  if (const auto mode = fs::getPermissions(path)) static_cast<void>(fs::setPermissions(descriptor, *mode));
  // A network file system may report a full disk only now.
  if (fsync(descriptor) != 0) check({errno, std::generic_category()});
  check(fs::rename(draft, path));
}

}  // namespace kiln
