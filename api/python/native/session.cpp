// kiln.Session, and the records that it returns.
#include "kiln/session.h"

#include <nanobind/stl/chrono.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>

#include "api/python/native/bindings.h"

namespace kiln::python {
namespace {

using Text = std::optional<std::string>;
using Sink = std::function<void(std::string_view level, std::string_view message)>;

// In the order of LogLevel.
constexpr std::string_view level_names[] = {"debug", "info", "warning", "error", "off"};

// A sink that raises must not fail the work that logged.
LogSink guard_sink(Sink sink) {
  if (!sink) return {};
  return [sink = std::move(sink)](LogLevel level, std::string_view message) {
    const nb::gil_scoped_acquire locked;
    try {
      sink(level_names[static_cast<int>(level)], message);
    } catch (nb::python_error& error) {
      error.discard_as_unraisable("log_sink");
    }
  };
}

void open_session(Session* self, nb::handle cache_dir, const Text& gpu, const Text& mode,
                  std::optional<bool> compile, const Text& log_level, Sink log_sink) {
  SessionOptions options{
      .gpu = gpu.value_or(""), .compile = compile, .log_sink = guard_sink(std::move(log_sink))};
  if (!cache_dir.is_none()) options.cache_dir = to_path(cache_dir);
  if (mode) options.mode = parse_mode(*mode);
  if (log_level) options.log_level = static_cast<LogLevel>(choose("log_level", *log_level, level_names));
  const nb::gil_scoped_release unlocked;
  new (self) Session(options);
}

// Each call that lets other threads run works on its own copy of the graph, which they might change.
Plan plan(const Session& session, const Graph& graph, const Text& name) {
  const Graph copy = graph;  // NOLINT(performance-unnecessary-copy-initialization)
  const nb::gil_scoped_release unlocked;
  return session.plan(copy, {name.value_or("")});
}

Explanation explain(const Session& session, const Graph& graph, const DimMap& dims) {
  const Graph copy = graph;  // NOLINT(performance-unnecessary-copy-initialization)
  const nb::gil_scoped_release unlocked;
  return session.explain(copy, to_dims(dims));
}

std::vector<PinInfo> pin(const Session& session, const Graph& graph, const std::string& name) {
  const Graph copy = graph;  // NOLINT(performance-unnecessary-copy-initialization)
  const nb::gil_scoped_release unlocked;
  return session.pin(copy, name);
}

using Ranges = decltype(WarmOptions::ranges);
using Progress = std::function<void(PlanInfo, int, int)>;

WarmOptions warm_options(const DimValues& dims, const Ranges& ranges, int jobs, const Progress& progress) {
  // Handling signals between plans lets Ctrl-C end a long run.
  return {dims, ranges, jobs, [&progress](const PlanInfo& info, int done, int total) {
            const nb::gil_scoped_acquire locked;
            if (PyErr_CheckSignals() != 0) throw nb::python_error();
            if (progress) progress(info, done, total);
          }};
}

WarmResult warm(const Session& session, const std::vector<Graph>& graphs, const DimValues& dims,
                const Ranges& ranges, int jobs, const Progress& progress) {
  return session.warm(graphs, warm_options(dims, ranges, jobs, progress));
}

WarmResult tune(const Session& session, const std::vector<Graph>& graphs, const DimValues& dims,
                const Ranges& ranges, int jobs, const Progress& progress, int candidates,
                std::chrono::milliseconds budget) {
  return session.tune(graphs, warm_options(dims, ranges, jobs, progress), {candidates, budget});
}

std::int64_t clear(const Session& session, const std::vector<std::string>& keys, bool all, bool stale,
                   std::optional<std::chrono::seconds> older_than) {
  return session.clear({keys, all, stale, older_than});
}

// A class that prints as its fields.
template <class Record>
nb::class_<Record> record(nb::module_& module, const char* name) {
  return nb::class_<Record>(module, name).def("__repr__", [](nb::handle self) {
    nb::list fields;
    for (const nb::handle field : self.type().attr("__dict__"))
      if (nb::str(field).c_str()[0] != '_') fields.append(nb::str("{}={!r}").format(field, self.attr(field)));
    return nb::str("{}({})").format(self.type().attr("__name__"), nb::str(", ").attr("join")(fields));
  });
}

void bind_records(nb::module_& module) {
  record<KernelInfo>(module, "KernelInfo")
      .def_ro("key", &KernelInfo::key)
      .def_ro("bytes", &KernelInfo::bytes)
      .def_ro("registers", &KernelInfo::registers)
      .def_ro("spill_bytes", &KernelInfo::spill_bytes)
      .def_ro("dynamic_smem", &KernelInfo::dynamic_smem);
  record<PlanInfo>(module, "PlanInfo")
      .def_ro("key", &PlanInfo::key)
      .def_ro("name", &PlanInfo::name)
      .def_ro("plan", &PlanInfo::plan)
      .def_ro("gpu", &PlanInfo::gpu)
      .def_ro("sizes", &PlanInfo::sizes)
      .def_ro("time_us", &PlanInfo::time_us)
      .def_ro("tflops", &PlanInfo::tflops)
      .def_ro("margin", &PlanInfo::margin)
      .def_ro("stale", &PlanInfo::stale)
      .def_ro("pinned", &PlanInfo::pinned)
      .def_ro("kernels", &PlanInfo::kernels);
  record<PinInfo>(module, "PinInfo")
      .def_ro("key", &PinInfo::key)
      .def_ro("name", &PinInfo::name)
      .def_ro("plan", &PinInfo::plan)
      .def_ro("gpu", &PinInfo::gpu)
      .def_ro("sizes", &PinInfo::sizes)
      .def_ro("fault", &PinInfo::fault);
  record<WarmResult>(module, "WarmResult")
      .def_ro("compiled", &WarmResult::compiled)
      .def_ro("hits", &WarmResult::hits)
      .def_ro("timed", &WarmResult::timed)
      .def_ro("plans", &WarmResult::plans);
  record<Explanation::Candidate>(module, "Candidate")
      .def_ro("plan", &Explanation::Candidate::plan)
      .def_ro("launches", &Explanation::Candidate::launches);
  record<Explanation::Declined>(module, "Declined")
      .def_ro("engine", &Explanation::Declined::engine)
      .def_ro("reason", &Explanation::Declined::reason);
  record<Explanation>(module, "Explanation")
      .def_ro("plans", &Explanation::plans)
      .def_ro("declined", &Explanation::declined);
  record<Counters>(module, "Counters")
      .def_ro("hits", &Counters::hits)
      .def_ro("misses", &Counters::misses)
      .def_ro("compiles", &Counters::compiles);
}

}  // namespace

void bind_session(nb::module_& module) {
  bind_records(module);
  const auto none = nb::none();

  nb::class_<Session>(module, "Session")
      .def("__init__", open_session, "cache_dir"_a = none, nb::kw_only(), "gpu"_a = none, "mode"_a = none,
           "compile"_a = none, "log_level"_a = none, "log_sink"_a = none)
      .def("plan", plan, "graph"_a, "name"_a = none)
      .def("warm", warm, "graphs"_a, "dims"_a = nb::dict(), nb::kw_only(), "ranges"_a = nb::dict(),
           "jobs"_a = 0, "progress"_a = none, WithoutGil())
      .def("tune", tune, "graphs"_a, "dims"_a = nb::dict(), nb::kw_only(), "ranges"_a = nb::dict(),
           "jobs"_a = 0, "progress"_a = none, "candidates"_a = TuneOptions().candidates,
           "budget"_a = TuneOptions().budget, WithoutGil())
      .def("pin", pin, "graph"_a, "plan"_a)
      .def("pins", &Session::pins, WithoutGil())
      .def("unpin", &Session::unpin, "keys"_a, WithoutGil())
      .def(
          "list", [](const Session& session) { return session.list(); }, WithoutGil())
      .def("clear", clear, "keys"_a = nb::tuple(), nb::kw_only(), "all"_a = false, "stale"_a = false,
           "older_than"_a = none, WithoutGil())
      .def("explain", explain, "graph"_a, "dims"_a = nb::dict())
      .def("counters", &Session::counters);
}

}  // namespace kiln::python
