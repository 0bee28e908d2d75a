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

}  // namespace

Bundle::Bundle(std::string name, std::optional<std::string_view> image, Migrations migrations)
    : name_(std::move(name)) {
  with_sqlite("read", name_, [&] {
    sql::Connection connection = image ? sql::Connection::in_memory(*image) : open_file(name_);
    const int format = read_format(connection, migrations, FileKind::bundle);
    if (format == 0) throw sql::Failure(sql::Failure::Kind::damaged, "it is empty");
    if (format < std::ssize(migrations)) {
      connection_.emplace(sql::Connection::in_memory(connection.image()));
      migrate(*connection_, migrations, FileKind::bundle);
    } else {
      connection_.emplace(std::move(connection));
    }
    // Nobody writes it, so one transaction serves every read, and its pages stay in memory.
    connection_->run_script("BEGIN");
  });
}

Bundle::~Bundle() {
  const std::lock_guard lock(sql::global_mutex());
  connection_.reset();
}

void Bundle::read(const sql::Work& work) {
  with_sqlite("read", name_, [&] { work(*connection_); });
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

void write_bundle(const std::string& path, const std::function<void(const AddEntries&)>& fill) {
  publish_file(path, [&](int /*descriptor*/, const std::string& draft) {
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
    close(descriptor);
    unlink(draft.c_str());
  });
  write(descriptor, draft);
  // A network file system may report a full disk only now.
  if (fsync(descriptor) != 0) check({errno, std::generic_category()});
  check(fs::rename(draft, path));
}

}  // namespace kiln
