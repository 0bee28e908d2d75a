// Launching on a real GPU: rebinding, resizing, streams, CUDA graphs and PDL.
#include <doctest/doctest.h>

#include <future>

#include "api/session/access.h"
#include "api/tuning/trial.h"
#include "jit/compile/compiler.h"
#include "jit/launch/device_handles.h"
#include "test/support/linear.h"
#include "test/support/needs_gpu.h"
#include "test/support/rejection.h"
#include "test/support/scratch_cache.h"

namespace kiln {
namespace {

constexpr Linear layer{.n = 1024, .k = 512};
constexpr std::size_t ample_workspace = 16 << 20;
enum Binding { x, w, bias, y };

// The cases share their kernels, to compile each once.
const Session& shared_session() {
  static const ScratchCache cache;
  static const Session session({.cache_dir = cache.folder});
  return session;
}

void wait_for(const Trial& trial) {
  system_driver().check(system_driver().synchronize_stream(trial.stream()), "waiting for a stream");
}

void require_passed(const Verdict& verdict) { REQUIRE_MESSAGE(verdict.passed, verdict.message); }

std::vector<double> checked_output(Trial& trial, const Plan& plan) {
  require_passed(trial.check(plan));
  return trial.read("y");
}

std::vector<double> launched_output(Trial& trial, Launch& launch) {
  const Workspace workspace = trial.workspace(ample_workspace);
  trial.reset();
  launch.run(trial.addresses(), trial.stream(), workspace);
  require_passed(trial.verify());
  return trial.read("y");
}

// The tensors of `layer` have no gaps.
std::int64_t element_count(const TensorView& view) {
  return view.rank == 1 ? view.shape[0] : view.shape[0] * view.shape[1];
}

TEST_CASE("a launch rebound to other buffers gives the bits of the checked path" * needs_gpu()) {
  const Plan plan = shared_session().plan(layer.graph());
  for (const std::int64_t m : {16, 128}) {
    Trial first(plan.graph(), {{"m", m}}, {.seed = 1});
    Trial second(plan.graph(), {{"m", m}}, {.seed = 2});
    Launch launch = plan.prepare({{"m", m}});
    for (Trial* trial : {&first, &second, &first}) {
      CHECK(launched_output(*trial, launch) == checked_output(*trial, plan));
    }
  }
}

TEST_CASE("a launch resized from 128 to 512 gives the bits of one prepared at 512" * needs_gpu()) {
  const Plan plan = shared_session().plan(layer.graph());
  Trial small(plan.graph(), {{"m", 128}});
  Trial large(plan.graph(), {{"m", 512}});
  Launch resized = plan.prepare({{"m", 128}});
  Launch prepared = shared_session().plan(layer.graph(), {.name = resized.name()}).prepare({{"m", 512}});
  const std::vector<double> before = launched_output(small, resized);

  resized.resize({{"m", 512}});
  CHECK(launched_output(large, resized) == launched_output(large, prepared));
  resized.resize({{"m", 0}});
  resized.run({nullptr, small.addresses()[w], small.addresses()[bias], nullptr}, small.stream());
  resized.resize({{"m", 128}});
  CHECK(launched_output(small, resized) == before);
}

TEST_CASE("a captured node has the shared memory of the table" * needs_gpu()) {
  const Driver& driver = system_driver();
  const Plan plan = shared_session().plan(layer.graph());
  Trial trial(plan.graph(), {{"m", 128}});
  const Workspace workspace = trial.workspace(ample_workspace);
  const DeviceStream stream(driver);
  const DeviceGraph graph(stream, [&] { plan.execute(trial.views(), stream.get(), workspace); });

  const std::vector<Step> steps = SessionAccess::record(plan, {{"m", 128}})->variant.steps;
  REQUIRE(steps.size() == 1);
  CUgraphNode node = nullptr;
  std::size_t count = 1;
  driver.check(driver.graph_nodes(graph.get(), &node, &count), "listing nodes");
  CUDA_KERNEL_NODE_PARAMS params{};
  driver.check(driver.kernel_node_params(node, &params), "reading a node");
  CHECK(params.sharedMemBytes == steps[0].shape.shared_bytes);
  CHECK(params.blockDimX == steps[0].shape.threads);
}

TEST_CASE("one plan serves two threads and streams, 1,000 launches each" * needs_gpu()) {
  const Plan plan = shared_session().plan(layer.graph());
  Trial first(plan.graph(), {{"m", 128}}, {.seed = 1});
  Trial second(plan.graph(), {{"m", 100}}, {.seed = 2});
  const std::vector expected{checked_output(first, plan), checked_output(second, plan)};

  // A new thread has no context, so each launch also brings its own.
  const auto flood = [&](Trial& trial) {
    const Workspace workspace = trial.workspace(ample_workspace);
    trial.reset();
    return std::async(std::launch::async, [&plan, &trial, workspace] {
      for (int count = 0; count < 1000; ++count) plan.execute(trial.views(), trial.stream(), workspace);
      return system_machine().thread_device();
    });
  };
  auto one = flood(first);
  auto other = flood(second);
  CHECK(one.get() == -1);
  CHECK(other.get() == -1);
  CHECK(first.read("y") == expected[0]);
  CHECK(second.read("y") == expected[1]);
}

TEST_CASE("a plan first seen during capture replays with new contents, even after clear" * needs_gpu()) {
  const Driver& driver = system_driver();
  // No other case has this kernel, so the capture compiles and loads it.
  const Graph graph = Linear{.n = layer.n, .k = layer.k, .activation = "neg"}.graph();
  Trial lower(graph, {{"m", 128}}, {.seed = 1});
  Trial upper(graph, {{"m", 100}}, {.seed = 2});
  Trial later(graph, {{"m", 128}}, {.seed = 3});
  const Workspace workspace = lower.workspace(ample_workspace);
  const DeviceStream stream(driver);
  const ScratchCache cache;
  std::optional<DeviceGraph> captured;
  std::vector<double> eager_later, eager_upper;
  {
    const Session session({.cache_dir = cache.folder});
    const Plan plan = session.plan(graph);
    captured.emplace(stream, [&] {
      for (const Trial* trial : {&lower, &upper}) plan.execute(trial->views(), stream.get(), workspace);
    });
    CHECK(session.counters().misses == 1);
    eager_later = checked_output(later, plan);
    eager_upper = checked_output(upper, plan);
    CHECK(session.clear({.all = true}) == 1);
  }

  for (Trial* trial : {&lower, &upper}) {
    trial->reset();
    wait_for(*trial);
  }
  for (const Binding input : {x, w, bias}) {
    driver.check(driver.copy_on_device(device_pointer(lower.addresses()[input]),
                                       device_pointer(later.addresses()[input]),
                                       2 * element_count(later.views()[input]), stream.get()),
                 "copying an input");
  }
  captured->replay();
  stream.synchronize();
  CHECK(lower.read("y") == eager_later);
  CHECK(upper.read("y") == eager_upper);
}

TEST_CASE("tensors that break the graph are rejected, and the context survives" * needs_gpu()) {
  const Plan plan = shared_session().plan(layer.graph());
  Trial trial(plan.graph(), {{"m", 128}});
  require_passed(trial.check(plan));
  const auto rejects = [&](Binding tensor, std::string_view words, auto change) {
    std::vector<TensorView> views = trial.views();
    change(views[tensor]);
    check_rejects(ErrorCode::invalid_argument, words, [&] { plan.execute(views, trial.stream()); });
  };
  const auto misalign = [](TensorView& view) { view.data = static_cast<const char*>(view.data) + 2; };
  rejects(x, "x: the address", misalign);
  rejects(y, "y: the address", misalign);
  rejects(y, "y: the row stride is 1 element", [](TensorView& view) { view.stride = {1, 128}; });
  rejects(y, "y: the row stride is 1032", [](TensorView& view) { view.stride[0] += 8; });
  rejects(w, "w: the dtype is f16", [](TensorView& view) { view.dtype = DType::f16; });
  require_passed(trial.check(plan));
}

// Lets the next kernel start at once, and only 2 ms later does its writes. A null source writes NaN.
constexpr const char* slow_source = R"(
struct Write { unsigned short* to; const unsigned short* from; long long count; };
struct Params { Write writes[5]; };
unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time) :: "memory");
  return time;
}
extern "C" __global__ void slow(const __grid_constant__ Params params) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (const auto start = now_ns(); now_ns() - start < 2000000;) {}
  for (const Write& write : params.writes) {
    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < write.count; i += gridDim.x * blockDim.x) {
      write.to[i] = write.from != nullptr ? write.from[i] : 0xffff;
    }
  }
})";

struct Write {
  const void* to;
  const void* from;
  std::int64_t count;
};
using Writes = std::array<Write, 5>;

Kernel slow_kernel() { return compile({"slow", slow_source, Arch::sm90a, sizeof(Writes)}).kernel; }

void launch_slow(const Kernel& kernel, Writes writes, Stream stream) {
  CUkernel handle = system_machine().load(kernel, {.table = {sizeof writes}}, current_device);
  const CUlaunchConfig config{8, 1, 1, 256, 1, 1, 0, stream};
  void* arguments[] = {&writes};
  system_driver().check(
      system_driver().launch_kernel(&config, reinterpret_cast<CUfunction>(handle), arguments, nullptr),
      "launching the slow kernel");
}

bool has_hopper() { return has_gpu() && system_machine().profile(0).arch == Arch::sm90a; }

TEST_CASE("the slow kernel compiles") { CHECK(slow_kernel().registers > 0); }

TEST_CASE("a launch under PDL waits for a slow kernel that signals early" * needs_gpu(has_hopper())) {
  const Driver& driver = system_driver();
  const Kernel slow = slow_kernel();
  for (const bool constant : {false, true}) {
    const Graph graph = Linear{.n = layer.n, .k = layer.k, .constant_weights = constant}.graph();
    // Without this, the plan that has no constant would serve both.
    shared_session().warm({graph}, {.dims = {{"m", {16, 128, 1024}}}});
    const Plan plan = shared_session().plan(graph);
    for (const std::int64_t m : {16, 128, 1024}) {
      Launch launch = plan.prepare({{"m", m}});
      INFO(launch.name(), " at m = ", m, ", constant weights: ", constant);
      CHECK(SessionAccess::record(plan, {{"m", m}})->variant.steps[0].shape.dependent);
      Trial trial(graph, {{"m", m}});
      const Trial pristine(graph, {{"m", m}});
      wait_for(pristine);
      // A kernel's first launch may wait for the stream while it loads, and so hide an early read.
      launched_output(trial, launch);
      const Workspace workspace = trial.workspace(ample_workspace);
      trial.reset();

      Writes writes{};
      for (const Binding input : {x, w, bias}) {
        if (input == w && constant) continue;
        writes[input] = {trial.addresses()[input], pristine.addresses()[input],
                         element_count(trial.views()[input])};
        driver.check(driver.fill_bytes(device_pointer(writes[input].to), 0xff, 2 * writes[input].count,
                                       trial.stream()),
                     "spoiling an input");
      }
      writes[y] = {trial.addresses()[y], nullptr, element_count(trial.views()[y])};
      writes.back() = {workspace.data, nullptr, static_cast<std::int64_t>(launch.workspace_bytes() / 2)};
      wait_for(trial);
      launch_slow(slow, writes, trial.stream());
      launch.run(trial.addresses(), trial.stream(), workspace);
      require_passed(trial.verify());
    }
  }
}

}  // namespace
}  // namespace kiln
