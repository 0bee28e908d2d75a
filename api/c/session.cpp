// The session functions of kiln.h.
#include "api/c/boundary.h"

using namespace kiln;
using namespace kiln::c;

namespace {

static_assert(KILN_LOG_DEBUG == int(LogLevel::debug) && KILN_LOG_ERROR == int(LogLevel::error));

SessionOptions read_options(const kiln_session_options* given) {
  if (given == nullptr) return {};
  if (given->size != sizeof(kiln_session_options)) {
    fail(ErrorCode::invalid_argument, "options.size is {}, but must be sizeof(kiln_session_options), {}",
         given->size, sizeof(kiln_session_options));
  }
  SessionOptions options{.cache_dir = or_empty(given->cache_dir), .gpu = or_empty(given->gpu)};
  if (given->mode != nullptr) options.mode = parse_mode(given->mode);
  if (given->never_compile != 0) options.compile = false;
  if (given->log != nullptr) {
    options.log_sink = [log = given->log, context = given->log_context](LogLevel level,
                                                                        std::string_view text) {
      log(context, static_cast<int>(level), std::string(text).c_str());
    };
  }
  return options;
}

const Session& unwrap(const kiln_session* session) { return required(session, "session")->session; }

Graph read_graph(const char* json) { return Graph::from_json(required(json, "graph_json")); }

}  // namespace

// It is a view of a string literal.
const char* kiln_version() { return version().data(); }

kiln_status kiln_session_create(const kiln_session_options* options, kiln_session** session) {
  return create(session, "session", [&] { return Session(read_options(options)); });
}

void kiln_session_free(kiln_session* session) { delete session; }

kiln_status kiln_session_warm(const kiln_session* session, const char* graph_json) {
  return guard([&] { unwrap(session).warm({read_graph(graph_json)}); });
}

kiln_status kiln_session_tune(const kiln_session* session, const char* graph_json) {
  return guard([&] { unwrap(session).tune({read_graph(graph_json)}); });
}

kiln_status kiln_session_list(const kiln_session* session, void (*visit)(void*, const kiln_plan_info*),
                              void* context) {
  return guard([&] {
    required(visit, "visit");
    unwrap(session).list([&](const PlanInfo& plan) {
      const kiln_plan_info info{plan.key.c_str(), plan.name.c_str(), plan.plan.c_str(), plan.gpu.c_str(),
                                plan.sizes.c_str()};
      visit(context, &info);
    });
  });
}

kiln_status kiln_session_clear(const kiln_session* session, const char* key) {
  return guard([&] { unwrap(session).clear({.keys = {required(key, "key")}}); });
}

kiln_status kiln_session_clear_all(const kiln_session* session) {
  return guard([&] { unwrap(session).clear({.all = true}); });
}

kiln_status kiln_session_counters(const kiln_session* session, kiln_counters* counters) {
  return guard([&] {
    const Counters counted = unwrap(session).counters();
    *required(counters, "counters") = {counted.hits, counted.misses, counted.compiles};
  });
}

kiln_status kiln_session_pin(const kiln_session* session, const char* graph_json, const char* plan) {
  return guard([&] { unwrap(session).pin(read_graph(graph_json), required(plan, "plan")); });
}

kiln_status kiln_session_pins(const kiln_session* session, void (*visit)(void*, const kiln_pin_info*),
                              void* context) {
  return guard([&] {
    required(visit, "visit");
    for (const PinInfo& pin : unwrap(session).pins()) {
      const kiln_pin_info info{pin.key.c_str(), pin.name.c_str(),  pin.plan.c_str(),
                               pin.gpu.c_str(), pin.sizes.c_str(), pin.fault.c_str()};
      visit(context, &info);
    }
  });
}

kiln_status kiln_session_unpin(const kiln_session* session, const char* key) {
  return guard([&] { unwrap(session).unpin({required(key, "key")}); });
}

kiln_status kiln_plan_create(const kiln_session* session, const char* graph_json, const char* name,
                             kiln_plan** plan) {
  return create(plan, "plan", [&] { return unwrap(session).plan(read_graph(graph_json), {or_empty(name)}); });
}
