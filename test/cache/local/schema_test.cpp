// Formats: older, newer and other programs'.
#include <doctest/doctest.h>

#include "cache/local/database.h"
#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

void check_left_alone(ScratchCache& cache, const std::string& why) {
  const std::string before = file_bytes(cache.database);
  Store store = cache.open();
  CHECK_FALSE(store.find_plan(numbered_key(0)));
  CHECK(mentions(store.put_plan(sample_plan(0)).value_or(""), why));
  CHECK_THROWS_AS(all_plans(store), Error);
  CHECK_THROWS_AS(store.remove({.all = true}), Error);
  CHECK(cache.warned_once(why));
  CHECK(file_bytes(cache.database) == before);
  CHECK(cache.files() == std::vector<std::string>{"kiln.db"});
}

// Reads the cache as a later Kiln would, whose format is this one's and then `script`.
std::int64_t read_after(const ScratchCache& cache, const char* script, const char* question) {
  std::vector<const char*> scripts(store_migrations().begin(), store_migrations().end());
  scripts.push_back(script);
  std::int64_t answer = -1;
  Database(Folder(cache.folder, false), {}, {}, scripts)
      .transact(Access::read, [&](sql::Connection& connection) { answer = connection.integer(question); });
  return answer;
}

TEST_CASE_FIXTURE(ScratchCache, "a new file is marked as Kiln's, and keeps the checksums of format 1") {
  fill(1);
  CHECK(file_bytes(database).substr(68, 4) == "Kiln");
  CHECK(ask_sql("PRAGMA user_version") == 1);
  sql::Connection connection(database, false);
  sql::Rows row =
      connection.query("SELECT plans.checksum, candidate, min(kernels.checksum) FROM plans, kernels");
  REQUIRE(row.next());
  CHECK(row.text(0) == "7bc5cc83ef4d9409e9a89b4c6ca77ec4");
  CHECK(row.text(1) == "02122a557907cf5c7fc7d3369e58a492");
  CHECK(row.text(2) == "bcda057127ab87134b5cb77363147cbf");
}

TEST_CASE_FIXTURE(ScratchCache, "a newer format is left untouched, even if its schema cannot be parsed") {
  fill(1);
  run_sql(
      "PRAGMA user_version = 2; PRAGMA writable_schema = ON;"
      "UPDATE sqlite_master SET sql = sql || ' FUTURE SYNTAX' WHERE name = 'plans'");
  check_left_alone(*this, "it has format 2");
}

TEST_CASE_FIXTURE(ScratchCache, "another program's database is left untouched") {
  SUBCASE("unmarked") { run_sql("CREATE TABLE plans (name); INSERT INTO plans VALUES ('holiday')"); }
  SUBCASE("marked") { run_sql("PRAGMA application_id = 7; PRAGMA user_version = 1"); }
  check_left_alone(*this, "another program's database");
}

TEST_CASE_FIXTURE(ScratchCache, "a migration keeps the entries, and a store that is open notices it") {
  fill(2);
  Store older = open();
  CHECK(older.find_plan(numbered_key(0)));
  const char* script = "ALTER TABLE plans ADD COLUMN weight DEFAULT 21";
  CHECK(read_after(*this, script, "SELECT sum(weight) FROM plans") == 42);
  CHECK(read_after(*this, script, "PRAGMA user_version") == 2);
  CHECK(older.put_plan(sample_plan(2)));
  CHECK(warned_once("it has format 2"));
}

TEST_CASE_FIXTURE(ScratchCache, "a migration that fails changes nothing") {
  fill(2);
  CHECK_THROWS_AS(read_after(*this, "DROP TABLE kernels; UPDATE plans SET key = 'same'", "SELECT 1"), Error);
  CHECK(open().find_plan(numbered_key(1)) == sample_plan(1));
}

}  // namespace
}  // namespace kiln
