// Where the cache lies, and what happens when that place is missing, read-only or shared.
#include <doctest/doctest.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <utility>

#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

constexpr uid_t stranger = 60002;

void check_serves_nothing(ScratchCache& cache, const std::string& why) {
  Store store = cache.open();
  for (int number = 0; number < 2; ++number) {
    CHECK_FALSE(store.find_plan(numbered_key(number)));
    store.lock(numbered_key(number));
    CHECK(mentions(store.put_plan(sample_plan(number)).value_or(""), why));
  }
  CHECK(cache.warned_once(why));
}

TEST_CASE("the default folder follows the environment, and is never relative by accident") {
  CHECK(Child([] {
          setenv("HOME", "/home/a", 1);
          setenv("XDG_CACHE_HOME", "/fast", 1);
          setenv("KILN_CACHE_DIR", "/chosen", 1);
          CHECK(default_cache_dir() == "/chosen");
          setenv("KILN_CACHE_DIR", "", 1);
          CHECK(default_cache_dir() == "/fast/kiln");
          setenv("XDG_CACHE_HOME", "", 1);
          CHECK(default_cache_dir() == "/home/a/.cache/kiln");
          unsetenv("XDG_CACHE_HOME");
          CHECK(default_cache_dir() == "/home/a/.cache/kiln");
          setenv("HOME", "", 1);
          CHECK(default_cache_dir() == "");
        }).succeeds());
}

TEST_CASE_FIXTURE(ScratchCache, "a folder may be relative, start with a tilde or look like a URI") {
  CHECK(Child([&] {
          setenv("HOME", root.c_str(), 1);
          REQUIRE(chdir(root.c_str()) == 0);
          Store relative("file:a b?mode=memory/", {});
          Store at_home("~/x/y", {});
          REQUIRE(chdir("/") == 0);
          CHECK_FALSE(relative.put_plan(sample_plan(0)));
          CHECK_FALSE(at_home.put_plan(sample_plan(0)));
        }).succeeds());
  CHECK(Store(root + "/file:a b?mode=memory", {}).find_plan(numbered_key(0)));
  CHECK(Store(root + "/x/y", {}).find_plan(numbered_key(0)));
}

TEST_CASE_FIXTURE(ScratchCache, "with no usable folder, a job goes on with one warning") {
  SUBCASE("no home") {
    const std::string kept = std::exchange(folder, "");
    check_serves_nothing(*this, "set KILN_CACHE_DIR");
    folder = kept;
  }
  SUBCASE("a file in the folder's place") {
    set_file_bytes(folder, "notes");
    check_serves_nothing(*this, "is not a folder");
    CHECK(file_bytes(folder) == "notes");
  }
  SUBCASE("a pipe in the database's place") {
    mkdir(folder.c_str(), 0700);
    mkfifo(database.c_str(), 0600);
    check_serves_nothing(*this, "not a regular file");
  }
  SUBCASE("a parent that cannot be written") {
    chmod(root.c_str(), 0555);
    CHECK(Child([&] {
            drop_privileges();
            check_serves_nothing(*this, "Permission denied");
          }).succeeds());
  }
}

TEST_CASE_FIXTURE(ScratchCache, "a read-only cache serves hits in silence, and warns once of misses") {
  fill(1);
  run_sql("UPDATE plans SET last_used = 0");
  SUBCASE("file and folder") { chmod(database.c_str(), 0444); }
  SUBCASE("only the folder") { chmod(database.c_str(), 0666); }
  chmod(folder.c_str(), 0555);
  CHECK(Child([&] {
          drop_privileges();
          Store store = open();
          CHECK(store.find_plan(numbered_key(0)) == sample_plan(0));
          CHECK(all_plans(store).size() == 1);
          CHECK(warnings.empty());
          CHECK_FALSE(store.lock(numbered_key(1)).held());
          CHECK(store.put_plan(sample_plan(1)));
          CHECK(store.put_plan(sample_plan(2)));
          CHECK(warned_once("readonly"));
          CHECK_THROWS_AS(store.remove({.all = true}), Error);
          CHECK(store.find_plan(numbered_key(0)));
        }).succeeds());
}

TEST_CASE_FIXTURE(ScratchCache, "a damaged file that cannot be moved is a miss") {
  fill(1);
  set_file_bytes(database, "This is not a database.");
  chmod(database.c_str(), 0444);
  chmod(folder.c_str(), 0555);
  CHECK(Child([&] {
          drop_privileges();
          check_serves_nothing(*this, "cannot be set aside");
        }).succeeds());
}

TEST_CASE_FIXTURE(ScratchCache, "a cache that is deleted while open is made again") {
  Store store = open();
  REQUIRE_FALSE(store.put_plan(sample_plan(0)));
  REQUIRE(unlink(database.c_str()) == 0);
  REQUIRE(rmdir(folder.c_str()) == 0);
  CHECK_FALSE(store.put_plan(sample_plan(1)));
  CHECK(open().find_plan(numbered_key(1)));
  CHECK(warnings.empty());
}

// Only root can make another user's file.
TEST_CASE_FIXTURE(ScratchCache, "in a folder that everyone can write, another user's files need opting in" *
                                    doctest::skip(geteuid() != 0)) {
  fill(1);
  std::string planted = database;
  chmod(folder.c_str(), 01777);
  SUBCASE("the database") {}
  SUBCASE("a journal") { set_file_bytes(planted += "-journal", ""); }
  SUBCASE("a link") {
    REQUIRE(rename(database.c_str(), (root + "/elsewhere").c_str()) == 0);
    REQUIRE(symlink("../elsewhere", database.c_str()) == 0);
  }
  SUBCASE("the cache folder itself") {
    planted = folder;
    chmod(folder.c_str(), 0755);
    chmod(root.c_str(), 01777);
  }
  SUBCASE("the folder that one's own link leads to") {
    planted = root + "/scratch";
    chmod(folder.c_str(), 0755);
    chmod(root.c_str(), 01777);
    REQUIRE(rename(folder.c_str(), planted.c_str()) == 0);
    REQUIRE(symlink("scratch", folder.c_str()) == 0);
  }
  REQUIRE(lchown(planted.c_str(), stranger, stranger) == 0);
  const std::string before = file_bytes(database);

  check_serves_nothing(*this, planted + " belongs to user 60002");
  CHECK(file_bytes(database) == before);
  CHECK(open({.trust_others = true}).find_plan(numbered_key(0)));
  CHECK(Child([&] {
          setenv("KILN_CACHE_TRUST", "everyone", 1);
          CHECK(open().find_plan(numbered_key(0)));
        }).succeeds());
}

TEST_CASE_FIXTURE(ScratchCache, "root's files, one's own, and those in a guarded folder are trusted" *
                                    doctest::skip(geteuid() != 0)) {
  fill(1);
  chmod(database.c_str(), 0644);
  const auto hits = [&](uid_t owner, mode_t folder_mode) {
    REQUIRE(chown(database.c_str(), owner, owner) == 0);
    chmod(folder.c_str(), folder_mode);
    return Child([&] {
             drop_privileges(60001);
             if (!open().find_plan(numbered_key(0))) _exit(1);
           })
        .succeeds();
  };
  CHECK(hits(0, 01777));
  CHECK(hits(60001, 01777));
  CHECK(hits(stranger, 0775));
  CHECK_FALSE(hits(stranger, 0777));
}

}  // namespace
}  // namespace kiln
