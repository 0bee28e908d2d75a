// Prepared launches, devices and threads, and what a warm launch may not do.
#include <algorithm>
#include <cstdlib>
#include <new>
#include <set>
#include <thread>
#include <utility>

#include "test/api/session/rig.h"

namespace {
thread_local std::size_t allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace kiln {
namespace {

const PlanOptions hopper{"hopper_gemm"};

TEST_CASE_FIXTURE(Rig, "a rebound launch has the bytes, grid and stream of the checked path") {
  const Plan plan = plan_of(layer.graph(), hopper);
  std::vector<TensorView> views = views_of(layer, 200);
  Launch launch = plan.prepare({{"m", 200}});
  launch.run(addresses_of(views), fake_stream(1));
  for (int tensor = 0; tensor < 4; ++tensor) views[tensor].data = tensor_address(10 + tensor);
  recorder.encoded.clear();
  launch.run(addresses_of(views), fake_stream(2));
  CHECK(recorder.encoded.empty());
  plan.execute(views, fake_stream(2));

  REQUIRE(recorder.launches.size() == 3);
  CHECK(recorder.launches[1] == recorder.launches[2]);
  CHECK(recorder.launches[1].params != recorder.launches[0].params);
  CHECK(recorder.launches[1].stream == fake_stream(2));
  const Variant variant = SessionAccess::record(plan, {{"m", 200}})->variant;
  CHECK(launch.name() == variant.name);
  CHECK(recorder.launches[1].shared_bytes == variant.steps[0].shape.shared_bytes);
}

TEST_CASE_FIXTURE(Rig, "resizing M encodes only the maps of A and C") {
  const Plan plan = plan_of(layer.graph(), hopper);
  const auto addresses = addresses_of(views_of(layer, 0));
  Launch launch = plan.prepare({{"m", 128}});
  launch.run(addresses, nullptr);
  REQUIRE(recorder.encoded.size() == 3);

  recorder.encoded.clear();
  launch.resize({{"m", 512}});
  launch.run(addresses, nullptr);
  std::multiset<const void*> encoded;
  for (const RecordedMap& map : recorder.encoded) encoded.insert(fake_address(map.address));
  CHECK(encoded == std::multiset{addresses[0], addresses[3]});

  plan.prepare({{"m", 512}}).run(addresses, nullptr);
  CHECK(recorder.launches.at(1) == recorder.launches.at(2));
  CHECK(recorder.launches.at(1).grid != recorder.launches.at(0).grid);
}

TEST_CASE_FIXTURE(Rig, "a launch refuses bad sizes and addresses, and stays as it was") {
  const Plan plan = plan_of(layer.graph(), hopper);
  auto addresses = addresses_of(views_of(layer, 0));
  Launch launch = plan.prepare({{"m", 128}});
  launch.run(addresses, nullptr);
  const auto rejects = [](std::string_view words, auto call) {
    check_rejects(ErrorCode::invalid_argument, words, call);
  };
  rejects("the symbol m needs a value", [&] { plan.prepare(); });
  rejects("\"rows\" is not one of its symbols", [&] { launch.resize({{"m", 1}, {"rows", 1}}); });
  rejects("m is given twice", [&] { launch.resize({{"m", 1}, {"m", 2}}); });
  rejects("m is 4294967296", [&] { launch.resize({{"m", std::int64_t{1} << 32}}); });
  rejects("takes 4 tensors", [&] { launch.run({addresses[0]}, nullptr); });
  rejects("w: the address 0x8", [&] {
    launch.run({addresses[0], fake_address(8), addresses[2], addresses[3]}, nullptr);
  });
  rejects("y: the address is null", [&] {
    launch.run({addresses[0], addresses[1], addresses[2], nullptr}, nullptr);
  });
  launch.run(addresses, nullptr);
  CHECK(recorder.launches == std::vector(2, recorder.launches.at(0)));
}

TEST_CASE_FIXTURE(Rig, "a warm execute, run or resize allocates nothing and looks nothing up") {
  const Plan plan = plan_of(layer.graph());
  const auto views = views_of(layer, 128);
  const auto smaller = views_of(layer, 100);
  const std::vector<NamedView> named{{"x", views[0]}, {"w", views[1]}, {"bias", views[2]}, {"y", views[3]}};
  const auto addresses = addresses_of(views);
  const std::size_t at_start = allocations;
  Launch launch = plan.prepare({{"m", 128}});
  REQUIRE(allocations > at_start);
  recorder.recording = false;

  // A look in the session's memory or in the store would allocate its key.
  const std::size_t before = allocations;
  plan.execute(views, nullptr, ample_workspace());
  plan.execute(smaller, nullptr, ample_workspace());
  plan.execute(named, nullptr, ample_workspace());
  plan.workspace_bytes_for(views);
  launch.run(addresses, nullptr, ample_workspace());
  launch.resize({{"m", 4096}});
  launch.run(addresses, nullptr, ample_workspace());
  const std::size_t after = allocations;
  CHECK(after == before);
}

TEST_CASE_FIXTURE(Rig, "a launch goes to its tensors' device, and leaves the caller's as it was") {
  const Session session = open();
  const Plan plan = session.plan(rectifier());
  for (const int current : {0, 1, -1}) {
    for (const int device : {0, 1, current_device}) {
      Recorder::set_thread_device(current);
      const int expected = device != current_device ? device : std::max(current, 0);
      const std::vector views{TensorView(tensor_address(0), DType::f32, {4, 64}, {}, device),
                              TensorView(tensor_address(1), DType::f32, {4, 64}, {}, expected)};
      Launch launch = plan.prepare({{"m", 4}}, device);
      recorder.launches.clear();
      recorder.contexts_pushed = 0;
      plan.execute(views, nullptr);
      launch.run(addresses_of(views), nullptr);
      CHECK(recorder.launches.at(0).device == expected);
      CHECK(recorder.launches.at(1).device == expected);
      CHECK(recorder.contexts_pushed == (current == expected ? 0 : 2));
      CHECK(recorder.machine().thread_device() == current);
    }
  }
  CHECK(session.counters().misses == 1);
  CHECK(recorder.libraries == 1);
}

TEST_CASE_FIXTURE(Rig, "a plan for another architecture is refused before it is compiled") {
  const Session session = open({.gpu = "a100"});
  check_rejects(ErrorCode::unsupported, "the plan is for a100 (sm_80), but device 0 is h100", [&] {
    session.plan(rectifier()).prepare({{"m", 1}});
  });
  CHECK(session.counters().compiles == 0);
}

TEST_CASE_FIXTURE(Rig, "threads that share a cold plan compile it once, and never mix their launches") {
  const Session session = open();
  const Plan plan = session.plan(rectifier());
  constexpr int threads = 4;
  const auto execute = [&](int thread) {
    plan.execute({TensorView(tensor_address(thread), DType::f32, {thread + 1, 64}),
                  TensorView(tensor_address(threads + thread), DType::f32, {thread + 1, 64})},
                 fake_stream(thread));
  };
  std::vector<std::jthread> running(threads);
  for (int thread = 0; thread < threads; ++thread) {
    running[thread] = std::jthread([&, thread] {
      for (int count = 0; count < 1000; ++count) execute(thread);
    });
  }
  running.clear();
  CHECK(session.counters().compiles == 1);

  const auto together = std::exchange(recorder.launches, {});
  for (int thread = 0; thread < threads; ++thread) {
    execute(thread);
    CHECK(std::count(together.begin(), together.end(), recorder.launches.back()) == 1000);
  }
}

}  // namespace
}  // namespace kiln
