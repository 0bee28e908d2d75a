// The C interface does what C++ does, and turns every failure into a status and a message.
#include <doctest/doctest.h>

#include <thread>
#include <utility>

#include "api/c/boundary.h"
#include "api/session/access.h"
#include "test/support/linear.h"
#include "test/support/recorder.h"
#include "test/support/scratch_cache.h"

using namespace kiln;

namespace {

void check_fails(kiln_status status, kiln_status expected, std::string_view words) {
  const std::string message = kiln_last_error();
  CHECK_MESSAGE(status == expected, message);
  CHECK_MESSAGE(message.find(words) != std::string::npos, message);
}

std::string graph_json() {
  Graph graph = Linear().graph();
  graph.set_dims("m", {16});
  return graph.to_json();
}

std::vector<std::string> keys_of(const kiln_session* session) {
  std::vector<std::string> keys;
  const auto add = [](void* context, const kiln_plan_info* plan) {
    static_cast<std::vector<std::string>*>(context)->emplace_back(plan->key);
  };
  REQUIRE(kiln_session_list(session, add, &keys) == KILN_OK);
  return keys;
}

// A plan on the recording driver, which has outlived its session.
struct Planned {
  Planned() {
    kiln_session session{SessionAccess::open({.cache_dir = cache.folder}, recorder.machine())};
    REQUIRE(kiln_plan_create(&session, graph_json().c_str(), nullptr, &plan) == KILN_OK);
    REQUIRE(kiln_plan_max_workspace_bytes(plan, &rows, 1, &bytes) == KILN_OK);
  }
  ~Planned() { kiln_plan_free(plan); }

  kiln_status execute() { return kiln_plan_execute(plan, tensors, 4, fake_stream(7), workspace, bytes); }

  ScratchCache cache;
  Recorder recorder;
  kiln_plan* plan = nullptr;
  kiln_dim rows{"m", 1};
  std::size_t bytes = 0;
  void* workspace = const_cast<void*>(fake_address(0x500000));
  const void* addresses[4] = {fake_address(0x100000), fake_address(0x200000), fake_address(0x300000),
                              fake_address(0x400000)};
  std::int64_t x_shape[2] = {1, 128}, w_shape[2] = {128, 256}, w_stride[2] = {1, 128}, y_shape[2] = {1, 256};
  kiln_tensor tensors[4] = {{addresses[0], KILN_BF16, KILN_CURRENT_DEVICE, 2, x_shape, nullptr},
                            {addresses[1], KILN_BF16, 0, 2, w_shape, w_stride},
                            {addresses[2], KILN_BF16, 0, 1, y_shape + 1, nullptr},
                            {addresses[3], KILN_BF16, 0, 2, y_shape, nullptr}};
};

}  // namespace

TEST_CASE("a session pins, tunes around the pin, and unpins") {
  const ScratchCache cache;
  kiln_session session{Session({.cache_dir = cache.folder, .gpu = "h100"})};
  check_fails(kiln_session_pin(&session, graph_json().c_str(), nullptr), KILN_INVALID_ARGUMENT,
              "plan is null");
  REQUIRE(kiln_session_pin(&session, graph_json().c_str(), "general_gemm") == KILN_OK);
  CHECK(kiln_session_tune(&session, graph_json().c_str()) == KILN_OK);
  std::string key;
  const auto visit = [](void* context, const kiln_pin_info* pin) {
    *static_cast<std::string*>(context) = pin->key;
    CHECK(std::string(pin->sizes) + pin->fault == "m=9..16");
  };
  REQUIRE(kiln_session_pins(&session, visit, &key) == KILN_OK);
  CHECK(kiln_session_unpin(&session, key.c_str()) == KILN_OK);
  CHECK(session.session.pins().empty());
}

TEST_CASE("a session warms, lists, counts and clears") {
  const ScratchCache cache;
  kiln_session_options options{sizeof options, cache.folder.c_str(), "h100", "fallback"};
  kiln_session* session = nullptr;
  REQUIRE(kiln_session_create(&options, &session) == KILN_OK);
  REQUIRE(kiln_session_warm(session, graph_json().c_str()) == KILN_OK);
  kiln_counters counters{};
  REQUIRE(kiln_session_counters(session, &counters) == KILN_OK);
  CHECK(counters.misses == 1);
  CHECK(counters.hits == 0);

  REQUIRE(keys_of(session).size() == 1);
  check_fails(kiln_session_clear(session, ""), KILN_INVALID_ARGUMENT, "key");
  CHECK(kiln_session_clear(session, keys_of(session)[0].c_str()) == KILN_OK);
  CHECK(keys_of(session).empty());
  REQUIRE(kiln_session_warm(session, graph_json().c_str()) == KILN_OK);
  CHECK(kiln_session_clear_all(session) == KILN_OK);
  CHECK(keys_of(session).empty());
  kiln_session_free(session);

  options.never_compile = 1;
  REQUIRE(kiln_session_create(&options, &session) == KILN_OK);
  check_fails(kiln_session_warm(session, graph_json().c_str()), KILN_NOT_CACHED, "linear");
  kiln_session_free(session);
}

TEST_CASE("warnings reach the callback with its context") {
  int warnings = 0;
  const auto count = [](void* context, int level, const char*) {
    *static_cast<int*>(context) += level == KILN_LOG_WARNING ? 1 : 0;
  };
  const kiln_session_options options{sizeof options, "/dev/null/cache", "h100", "fallback", 0,
                                     count,          &warnings};
  kiln_session* session = nullptr;
  kiln_plan* plan = nullptr;
  const kiln_dim rows{"m", 16};
  std::size_t bytes = 0;
  REQUIRE(kiln_session_create(&options, &session) == KILN_OK);
  REQUIRE(kiln_plan_create(session, graph_json().c_str(), nullptr, &plan) == KILN_OK);
  CHECK(kiln_plan_workspace_bytes(plan, &rows, 1, &bytes) == KILN_OK);
  CHECK(warnings == 1);
  kiln_session_free(session);
  kiln_plan_free(plan);
}

TEST_CASE_FIXTURE(Planned, "the checked and the bare way make the same launch") {
  REQUIRE(execute() == KILN_OK);
  const std::vector<RecordedLaunch> checked = std::exchange(recorder.launches, {});
  REQUIRE(!checked.empty());
  CHECK(checked[0].stream == fake_stream(7));

  kiln_launch* launch = nullptr;
  REQUIRE(kiln_launch_create(plan, &rows, 1, KILN_CURRENT_DEVICE, &launch) == KILN_OK);
  std::size_t needed = bytes + 1;
  CHECK(kiln_launch_workspace_bytes(launch, &needed) == KILN_OK);
  CHECK(needed <= bytes);
  CHECK(kiln_launch_run(launch, addresses, 4, fake_stream(7), workspace, bytes) == KILN_OK);
  CHECK(recorder.launches == checked);

  const kiln_dim none{"m", 0}, unknown{"rows", 1};
  check_fails(kiln_launch_resize(launch, &unknown, 1), KILN_INVALID_ARGUMENT, "rows");
  CHECK(kiln_launch_resize(launch, &none, 1) == KILN_OK);
  CHECK(kiln_launch_run(launch, addresses, 4, fake_stream(7), workspace, bytes) == KILN_OK);
  CHECK(recorder.launches == checked);
  kiln_launch_free(launch);
}

TEST_CASE_FIXTURE(Planned, "a bad tensor is refused before any launch") {
  std::string_view words;
  const auto spoil = [&](auto& field, auto value, std::string_view message) {
    field = value;
    words = message;
  };
  SUBCASE("dtype") { spoil(tensors[1].dtype, 99, "tensors[1]: 99 is not a dtype"); }
  SUBCASE("rank") { spoil(tensors[0].rank, SIZE_MAX, "tensors[0]: the rank"); }
  SUBCASE("shape") { spoil(tensors[3].shape, nullptr, "tensors[3]: the shape is null"); }
  SUBCASE("layout") { spoil(tensors[1].stride, nullptr, "w: "); }
  check_fails(execute(), KILN_INVALID_ARGUMENT, words);
  CHECK(recorder.launches.empty());
}

TEST_CASE_FIXTURE(Planned, "null pointers and wild counts are refused") {
  const kiln_status invalid = KILN_INVALID_ARGUMENT;
  const kiln_dim nameless{nullptr, 1};
  check_fails(kiln_session_create(nullptr, nullptr), invalid, "session is null");
  check_fails(kiln_session_warm(nullptr, "{}"), invalid, "session is null");
  check_fails(kiln_plan_execute(plan, nullptr, 4, nullptr, nullptr, 0), invalid, "tensors is null");
  check_fails(kiln_plan_execute(plan, tensors, SIZE_MAX, nullptr, nullptr, 0), invalid, "over the limit");
  check_fails(kiln_plan_workspace_bytes(plan, &nameless, 1, &bytes), invalid, "symbol is null");
  check_fails(kiln_plan_workspace_bytes(plan, &rows, 1, nullptr), invalid, "bytes is null");
  check_fails(kiln_launch_run(nullptr, addresses, 4, nullptr, nullptr, 0), invalid, "launch is null");
}

TEST_CASE("a failure leaves a null handle, and a message for its own thread") {
  kiln_session session{Session({.gpu = "h100"})};
  auto* plan = reinterpret_cast<kiln_plan*>(&session);
  check_fails(kiln_plan_create(&session, R"({"inptus": {}})", nullptr, &plan), KILN_INVALID_GRAPH, "inptus");
  CHECK(plan == nullptr);

  std::thread([] {
    CHECK(std::string(kiln_last_error()).empty());
    const kiln_session_options unsized{};
    kiln_session* other = nullptr;
    check_fails(kiln_session_create(&unsized, &other), KILN_INVALID_ARGUMENT, "options.size");
  }).join();
  CHECK(std::string(kiln_last_error()).find("inptus") != std::string::npos);
  CHECK(kiln_version() == version());
}
