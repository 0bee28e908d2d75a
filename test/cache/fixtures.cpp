// What the store's tests share.
#include "test/cache/fixtures.h"

#include <doctest/doctest.h>
#include <grp.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <utility>

#include "cache/sqlite.h"

namespace kiln {
namespace {

Kernel sample_kernel(int number, std::size_t cubin_bytes) {
  std::mt19937 random(number);
  std::string cubin(cubin_bytes, '\0');
  for (char& byte : cubin) byte = static_cast<char>(random());
  return {hash_fields({"kernel", std::to_string(number)}), "gemm", "// source", "NVRTC 13.0", cubin, 168, 8};
}

}  // namespace

Key numbered_key(int number) { return hash_fields({std::to_string(number)}); }

PlanRecord sample_plan(int number, std::size_t cubin_bytes) {
  const Expr m = Expr::variable(0);
  const Expr pitch = Expr::variable(1);
  const Step product{
      .kernel = 0,
      .table = {256,
                {{.kind = SlotKind::tensor_map,
                  .name = "a",
                  .offset = 0,
                  .location = {0, 0},
                  .map = {2, {4096, m}, {pitch * 2}, {64, 128}, 128, 256}},
                 {.kind = SlotKind::address, .name = "partial", .offset = 128, .location = {-1, m * 256}},
                 {.kind = SlotKind::stride, .name = "pitch", .offset = 136, .value = pitch},
                 {.kind = SlotKind::size, .name = "m", .offset = 144, .value = m},
                 {.kind = SlotKind::scalar, .name = "alpha", .offset = 252, .value = 0x3f800000}}},
      .shape = {{min(ceil_div(m, 128) * 2, 132), 1, 1}, 384, 2, 200000, true}};
  const Step sum{.kernel = 1,
                 .table = {8, {{.kind = SlotKind::address, .name = "c", .offset = 0, .location = {2, 0}}}},
                 .shape = {{m, 2, 3}, 128}};
  return {.key = numbered_key(number),
          .problem = hash_fields({"problem", std::to_string(number)}),
          .build = "build",
          .name = "graph " + std::to_string(number),
          .graph = R"({"ops": []})",
          .sizes = "m=65..128",
          .gpu = "h100",
          .variant =
              {"gemm[tile=128x256,stages=4]", 3, 2, {product, sum}, m * 1024, {{"the rows", m, 0, 1 << 30}}},
          .kernels = {sample_kernel(-1, 6000), sample_kernel(number, cubin_bytes)}};
}

Timing sample_timing(const PlanRecord& plan, const std::string& sizes, double time_us) {
  return {plan.problem, candidate_key(plan), plan.variant.name, sizes, plan.gpu, time_us};
}

std::string file_bytes(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

void set_file_bytes(const std::string& path, const std::string& bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

std::vector<PlanSummary> all_plans(Store& store) {
  std::vector<PlanSummary> plans;
  store.for_each_plan([&](const PlanSummary& plan) { plans.push_back(plan); });
  return plans;
}

bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// Every user can reach /tmp, which is not so for TMPDIR.
ScratchCache::ScratchCache() : root("/tmp/kiln-test-XXXXXX") {
  REQUIRE(mkdtemp(root.data()) != nullptr);
  chmod(root.c_str(), 0755);
  folder = root + "/cache";
  database = folder + "/kiln.db";
}

ScratchCache::~ScratchCache() {
  chmod(root.c_str(), 0700);
  chmod(folder.c_str(), 0700);
  std::error_code ignored;
  std::filesystem::remove_all(root, ignored);
}

Store ScratchCache::open(const StoreOptions& options) {
  const auto keep = [this](LogLevel, std::string_view message) { warnings.emplace_back(message); };
  return {folder, Logger(LogLevel::warning, keep), options};
}

void ScratchCache::fill(int count) {
  Store store = open();
  for (int number = 0; number < count; ++number)
    REQUIRE(store.put_plan(sample_plan(number)).value_or("") == "");
}

void ScratchCache::run_sql(const std::string& statements) const {
  mkdir(folder.c_str(), 0700);
  sql::Connection(database, true).run_script(statements);
}

std::int64_t ScratchCache::ask_sql(const char* statement) const {
  return sql::Connection(database, false).integer(statement);
}

std::vector<std::string> ScratchCache::files() const {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder))
    names.push_back(entry.path().filename());
  std::sort(names.begin(), names.end());
  return names;
}

bool ScratchCache::warned_once(const std::string& about) const {
  if (warnings.size() == 1 && mentions(warnings[0], about)) return true;
  MESSAGE("the warnings were: ", join(warnings, " | "));
  return false;
}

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
