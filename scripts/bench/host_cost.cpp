// Measures what Kiln costs the host: a launch, a cold compile, a warm start and memory. It needs a GPU.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "api/session/access.h"
#include "jit/launch/device_handles.h"
#include "jit/launch/slots.h"
#include "jit/support/fail.h"
#include "test/support/linear.h"

namespace kiln {
namespace {

// Small enough that the GPU finishes a batch soon after the host has queued it.
constexpr std::int64_t rows = 128;
constexpr std::int64_t width = 512;
// Each gives a plan with a kernel of its own.
constexpr std::array activations{"relu", "silu", "gelu_tanh", "sigmoid", "tanh", "abs"};

Graph layer(std::string_view activation) { return Linear{width, width, activation}.graph(); }

template <class Work>
double microseconds(Work work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
}

double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

void report(std::string_view what, double value, std::string_view unit, std::string_view note = "") {
  fmt::print("{:<44}{:>9.3f} {:<3} {}\n", what, value, unit, note);
}

// One set of tensors for layer().
struct Tensors {
  static constexpr std::size_t bytes = width * width * 2;

  explicit Tensors(const DeviceStream& stream) : memory(stream, 4 * bytes) {
    const Driver& driver = stream.driver();
    driver.check(driver.fill_bytes(device_pointer(memory.data()), 0, 4 * bytes, stream.get()), "filling");
    stream.synchronize();
    for (std::size_t tensor = 0; tensor < addresses.size(); ++tensor) {
      addresses[tensor] = static_cast<char*>(memory.data()) + tensor * bytes;
    }
    views = views_at(rows);
  }

  std::array<TensorView, 4> views_at(std::int64_t m) const {
    return {TensorView(addresses[0], DType::bf16, {m, width}),
            TensorView(addresses[1], DType::bf16, {width, width}, {1, width}),
            TensorView(addresses[2], DType::bf16, {width}),
            TensorView(addresses[3], DType::bf16, {m, width})};
  }

  DeviceBuffer memory;
  std::array<const void*, 4> addresses{};
  std::array<TensorView, 4> views;
};

void measure_compiles(const std::string& cache) {
  ensure_context(system_machine());
  const Session session({.cache_dir = cache});
  const WarmOptions options{.dims = {{"m", {rows}}}};
  const auto compile = [&](int layer_index) {
    return microseconds([&] { session.warm({layer(activations[layer_index])}, options); }) / 1e6;
  };
  const double first = compile(0);  // before explain() opens the cache
  report("cold compile, opening NVRTC and the cache", first, "s",
         session.explain(layer("relu"), {{"m", rows}}).plans[0].plan);
  report("cold compile, the next", compile(1), "s");
  std::vector<Graph> graphs(activations.size());
  std::transform(activations.begin(), activations.end(), graphs.begin(), layer);
  session.warm(graphs, options);
}

double resident_megabytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * getpagesize() / 1e6;
}

double page_faults() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

// What one plan costs from its graph to its first launch: times in microseconds, and page faults.
struct PlanCost {
  double total, planning, loading, launching, querying, faults;
};
PlanCost cost;

// Makes each of these functions add its time to `account`.
template <double PlanCost::*account, auto function, auto... others>
void charge(Driver& driver) {
  driver.*function = [](auto... arguments) {
    CUresult result = CUDA_SUCCESS;
    cost.*account += microseconds([&] { result = (system_driver().*function)(arguments...); });
    return result;
  };
  if constexpr (sizeof...(others) > 0) charge<account, others...>(driver);
}

Driver timed_driver() {
  Driver driver = system_driver();
  charge<&PlanCost::loading, &Driver::load_library, &Driver::library_kernel, &Driver::kernel_param_info,
         &Driver::set_kernel_attribute>(driver);
  charge<&PlanCost::launching, &Driver::launch_kernel, &Driver::encode_tensor_map>(driver);
  charge<&PlanCost::querying, &Driver::device_attribute, &Driver::device_name>(driver);
  return driver;
}

// The parts are those of the plan whose total is the median, so they add up.
void report_further_plan(std::vector<PlanCost> costs) {
  std::sort(costs.begin(), costs.end(),
            [](const PlanCost& a, const PlanCost& b) { return a.total < b.total; });
  const auto& [total, planning, loading, launching, querying, faults] = costs[costs.size() / 2];
  report("warm cache, each further plan", total / 1e3, "ms", fmt::format("{} page faults", faults));
  report("  Kiln: the graph and Session::plan", planning / 1e3, "ms");
  report("  Kiln: the cache and the tables", (total - planning - loading - launching - querying) / 1e3, "ms");
  report("  driver: loading the kernel", loading / 1e3, "ms");
  report("  driver: its first launch", launching / 1e3, "ms");
  report("  driver: the GPU's properties", querying / 1e3, "ms");
}

void measure_warm_start(const std::string& cache) {
  ensure_context(system_machine());
  const DeviceStream stream(system_driver());
  const Tensors tensors(stream);
  const double bare_memory = resident_megabytes();

  Machine machine(timed_driver());
  std::optional<Session> session;
  std::vector<Plan> plans;
  std::vector<PlanCost> costs;
  for (const char* activation : activations) {
    cost = {.faults = -page_faults()};
    cost.total = microseconds([&] {
      if (!session) session = SessionAccess::open({.cache_dir = cache, .compile = false}, machine);
      cost.planning = microseconds([&] { plans.push_back(session->plan(layer(activation))); });
      plans.back().execute(tensors.views, stream.get());
    });
    cost.faults += page_faults();
    costs.push_back(cost);
    stream.synchronize();
  }
  report("warm cache, from opening to the first launch", costs[0].total / 1e3, "ms");
  report_further_plan({costs.begin() + 1, costs.end()});
  report("memory over a bare context", resident_megabytes() - bare_memory, "MB");
}

// The arguments that Kiln gave cuLaunchKernelEx, to repeat without Kiln.
struct BareLaunch {
  CUlaunchConfig config;
  std::array<CUlaunchAttribute, 2> attributes;
  CUfunction function;
  std::array<ParamLine, max_param_bytes / sizeof(ParamLine)> params;
};

BareLaunch& intercept(const std::string& cache, const Tensors& tensors, Stream stream) {
  static BareLaunch bare;
  static std::size_t param_bytes;
  Driver spy = system_driver();
  spy.launch_kernel = [](const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
    expect(bare.function == nullptr && config->numAttrs <= bare.attributes.size(), "the plan is one launch");
    bare.config = *config;
    bare.config.attrs = bare.attributes.data();
    std::copy_n(config->attrs, config->numAttrs, bare.attributes.begin());
    bare.function = function;
    std::memcpy(bare.params.data(), arguments[0], param_bytes);
    return CUDA_SUCCESS;
  };
  Machine machine(spy);
  const Plan plan = SessionAccess::open({.cache_dir = cache}, machine).plan(layer("relu"));
  param_bytes = SessionAccess::record(plan, {{"m", rows}})->variant.steps[0].table.bytes;
  plan.execute(tensors.views, stream);
  return bare;
}

void measure_launches(const std::string& cache) {
  ensure_context(system_machine());
  const Driver& driver = system_driver();
  const DeviceStream stream(driver);
  const std::array<Tensors, 2> sets{Tensors(stream), Tensors(stream)};
  BareLaunch& bare = intercept(cache, sets[0], stream.get());
  void* arguments[] = {bare.params.data()};
  const Plan plan = Session({.cache_dir = cache}).plan(layer("relu"));
  Launch launch = plan.prepare({{"m", rows}});
  Launch resized = plan.prepare({{"m", rows}});
  // Neither is the size that the plan was loaded at, whose parameters it keeps.
  const std::array other_views{sets[0].views_at(rows - 1), sets[1].views_at(rows - 2)};

  // A batch is far shorter than the driver's queue, where a launch would wait for the GPU.
  constexpr int batch = 100;
  const auto time_batch = [&](auto call) {
    stream.synchronize();
    call(1);
    return microseconds([&] {
             for (int count = 0; count < batch; ++count) call(count % 2);
           }) /
           batch;
  };
  constexpr std::array names{"bare cuLaunchKernelEx", "Launch::run, every address new",
                             "Plan::execute, every address new", "Launch::resize and run, every address new",
                             "Plan::execute, every address and m new"};
  std::array<std::vector<double>, names.size()> times;
  for (int round = 0; round < 500; ++round) {
    times[0].push_back(time_batch([&](int) {
      driver.check(driver.launch_kernel(&bare.config, bare.function, arguments, nullptr), "launching");
    }));
    times[1].push_back(time_batch([&](int set) { launch.run(sets[set].addresses, stream.get()); }));
    times[2].push_back(time_batch([&](int set) { plan.execute(sets[set].views, stream.get()); }));
    times[3].push_back(time_batch([&](int set) {
      resized.resize({{"m", rows - set}});
      resized.run(sets[set].addresses, stream.get());
    }));
    times[4].push_back(time_batch([&](int set) { plan.execute(other_views[set], stream.get()); }));
  }
  for (std::size_t way = 0; way < names.size(); ++way) {
    report(names[way], median(times[way]), "us",
           fmt::format("{:.3f} x", median(times[way]) / median(times[0])));
  }
}

// Each measurement starts from a process that has opened neither the driver nor NVRTC.
bool run_in_child(void (*measure)(const std::string&), const std::string& cache) {
  const pid_t child = fork();
  if (child == 0) {
    try {
      measure(cache);
    } catch (const std::exception& error) {
      fmt::print(stderr, "host_cost: {}\n", error.what());
      std::exit(1);
    }
    std::exit(0);
  }
  int status = -1;
  return child > 0 && waitpid(child, &status, 0) == child && status == 0;
}

}  // namespace
}  // namespace kiln

int main() {
  using namespace kiln;
  std::string cache = "/tmp/kiln-host-cost-XXXXXX";
  if (mkdtemp(cache.data()) == nullptr) {
    std::perror("host_cost: making a folder in /tmp");
    return 1;
  }
  const bool done = run_in_child(measure_compiles, cache) && run_in_child(measure_warm_start, cache) &&
                    run_in_child(measure_launches, cache);
  std::error_code ignored;
  std::filesystem::remove_all(cache, ignored);
  return done ? 0 : 1;
}
