// The remote tier, against servers that each test starts on 127.0.0.1.
#include "cache/remote/redis.h"

#include <arpa/inet.h>
#include <doctest/doctest.h>
#include <llvm/Support/Program.h>
#include <unistd.h>

#include <thread>

#include "cache/format/bundle.h"
#include "kiln/error.h"
#include "test/cache/fixtures.h"

namespace kiln {
namespace {

using namespace std::chrono_literals;

bool can_run_redis() { return KILN_TESTS_REDIS && llvm::sys::findProgramByName("redis-server"); }

// Takes a free port, and never answers.
struct Listener {
  Listener() {
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    REQUIRE(bind(descriptor, reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(listen(descriptor, 16) == 0);
    getsockname(descriptor, reinterpret_cast<sockaddr*>(&address), &size);
    port = std::to_string(ntohs(address.sin_port));
  }
  ~Listener() { close(descriptor); }

  int descriptor = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
  std::string port;
};

struct Fleet : ScratchCache {
  Fleet() {
    for (int tries = 0; tries < 1000 && !mentions(file_bytes(log), "Ready to accept"); ++tries)
      std::this_thread::sleep_for(10ms);
    REQUIRE(mentions(file_bytes(log), "Ready to accept"));
  }

  // With an empty cache of its own.
  Store machine(const std::string& address) {
    folder = root + "/" + std::to_string(++machines);
    return open({.remote = address, .remote_timeout = 10s});
  }

  const std::string port = Listener().port;
  const std::string log = root + "/log";
  const std::string url = "redis://:s3cret%2F@x@127.0.0.1:" + port + "/2";
  Child server{[this] {
    execlp("redis-server", "redis-server", "--bind", "127.0.0.1", "--port", port.c_str(), "--save", "",
           "--dir", root.c_str(), "--logfile", log.c_str(), "--requirepass", "s3cret/@x", nullptr);
  }};
  int machines = 0;
};

TEST_CASE_FIXTURE(Fleet, "one machine's kernels, plans and timings serve the fleet" *
                             doctest::skip(!can_run_redis())) {
  const PlanRecord plan = sample_plan(0, 300'000);
  CHECK_FALSE(machine(url).find_plan(plan.key));
  CHECK_FALSE(machine(url).share(plan));
  CHECK_FALSE(machine(url).put_timing(sample_timing(plan, "1", 1)));
  CHECK_FALSE(machine(url).put_timing(sample_timing(plan, "2", 2)));
  CHECK(machine(url).find_kernel(plan.kernels[1].key) == plan.kernels[1]);
  CHECK(machine(url).timings(plan.problem).size() == 2);
  CHECK(machine(url).find_plan(plan.key) == plan);
  CHECK(open().summary(plan.key).value().time_us == 2);
  CHECK(warnings.empty());
}

TEST_CASE_FIXTURE(Fleet, "a remote entry that is not what its key says is a miss" *
                             doctest::skip(!can_run_redis())) {
  std::string bytes = pack({StoredPlan{sample_plan(0), 0}});
  SUBCASE("flipped") { bytes.at(bytes.find("graph 0")) ^= 1; }
  SUBCASE("cut short") { bytes.resize(2000); }
  SUBCASE("another's") { bytes = pack({StoredPlan{sample_plan(1), 0}}); }
  redis_backend(RedisAddress::parse(url), 10s)->put(RemoteBackend::Kind::plans, numbered_key(0), bytes);
  CHECK_FALSE(machine(url).find_plan(numbered_key(0)));
  CHECK(warned_once("is damaged"));
}

TEST_CASE_FIXTURE(Fleet, "a dead server or a wrong password is one warning, without the password" *
                             doctest::skip(!can_run_redis())) {
  std::string address = url;
  SUBCASE("dead") { server.kill(); }
  SUBCASE("wrong password") { address = "redis://:s3cret@127.0.0.1:" + port; }
  SUBCASE("no password") { address = "redis://127.0.0.1:" + port; }
  Store store = machine(address);
  CHECK_FALSE(store.find_plan(numbered_key(0)));
  CHECK_FALSE(store.put_plan(sample_plan(0)));
  CHECK(store.find_plan(numbered_key(0)));
  REQUIRE(warned_once("without the remote cache"));
  CHECK_FALSE(mentions(warnings[0], "s3cret"));
}

TEST_CASE_FIXTURE(ScratchCache, "a silent server is waited for once" * doctest::skip(!KILN_TESTS_REDIS)) {
  const Listener silent;
  Store store = open({.remote = "redis://127.0.0.1:" + silent.port, .remote_timeout = 100ms});
  for (int number = 0; number < 3; ++number) {
    CHECK_FALSE(store.find_plan(numbered_key(number)));
    CHECK_FALSE(store.put_plan(sample_plan(number)));
  }
  CHECK(warned_once("did not answer within 100 ms"));
  CHECK(close(accept(silent.descriptor, nullptr, nullptr)) == 0);
  CHECK(accept(silent.descriptor, nullptr, nullptr) < 0);
}

TEST_CASE("a URL is read, or refused without being quoted") {
  const RedisAddress address = RedisAddress::parse("redis://me:p%40ss@[::1]:7000/3\n");
  CHECK(fmt::format("{} {} {} {} {}", address.user, address.password, address.host, address.port,
                    address.database) == "me p@ss ::1 7000 3");
  for (const char* url : {"s3cret@h", "rediss://:s3cret@h", "redis://u:s3cret", "redis://:s3cret%@h",
                          "redis://:s3cret@", "redis://h?password=s3cret", "redis://h/s3cret"}) {
    std::string message;
    try {
      RedisAddress::parse(url);
    } catch (const Error& error) {
      message = error.what();
    }
    CHECK(mentions(message, "KILN_REMOTE"));
    CHECK_FALSE(mentions(message, "s3cret"));
  }
}

}  // namespace
}  // namespace kiln
