// The functions of kiln.h. Those that launch do not touch the heap.
#include <llvm/ADT/SmallVector.h>
#include <new>
#include <stdexcept>
#include "api/c/boundary.h"
#include "jit/graph/graph_def.h"

namespace kiln::c {
namespace {

static_assert(KILN_INVALID_GRAPH == int(ErrorCode::invalid_graph) &&
              KILN_INTERNAL == int(ErrorCode::internal));

// Holding the exception keeps its message alive with no allocation, which might fail in turn.
thread_local std::exception_ptr last_failure;
thread_local const char* last_message = "";

}  // namespace

kiln_status record_failure() noexcept {
  last_failure = std::current_exception();
  try {
    throw;
  } catch (const Error& error) {
    last_message = error.what();
    return static_cast<kiln_status>(error.code());
  } catch (const std::bad_alloc&) {
    last_message = "the host is out of memory";
    return KILN_OUT_OF_MEMORY;
  } catch (const std::exception& error) {
    last_message = error.what();
  } catch (...) {
    last_message = "an exception of an unknown type";
  }
  return KILN_INTERNAL;
}

}  // namespace kiln::c

const char* kiln_last_error() { return kiln::c::last_message; }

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

namespace {

static_assert(KILN_F32 == int(DType::f32) && KILN_BOOL == int(DType::boolean));
static_assert(KILN_CURRENT_DEVICE == current_device);

llvm::SmallVector<Dim, max_symbols> read_dims(const kiln_dim* dims, std::size_t count) {
  llvm::SmallVector<Dim, max_symbols> result;
  for (const kiln_dim& dim : array(dims, count, max_symbols, "dims"))
    result.push_back({required(dim.symbol, "a dim's symbol"), dim.value});
  return result;
}

TensorView read_tensor(const kiln_tensor& tensor, std::size_t index) {
  const auto refuse = [&](std::string_view rule) {
    fail(ErrorCode::invalid_argument, "tensors[{}]: {}", index, rule);
  };
  if (tensor.dtype < KILN_F32 || tensor.dtype > KILN_BOOL)
    refuse(fmt::format("{} is not a dtype", tensor.dtype));
  if (tensor.rank > max_rank)
    refuse(fmt::format("the rank is {}, over the limit of {}", tensor.rank, max_rank));
  if (tensor.rank > 0 && tensor.shape == nullptr) refuse("the shape is null");
  return {tensor.data, static_cast<DType>(tensor.dtype), std::span(tensor.shape, tensor.rank),
          std::span(tensor.stride, tensor.stride != nullptr ? tensor.rank : 0), tensor.device};
}

const Plan& unwrap(const kiln_plan* plan) { return required(plan, "plan")->plan; }

}  // namespace

void kiln_plan_free(kiln_plan* plan) { delete plan; }

kiln_status kiln_plan_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                      size_t* bytes) {
  return guard([&] { *required(bytes, "bytes") = unwrap(plan).workspace_bytes(read_dims(dims, dim_count)); });
}

kiln_status kiln_plan_max_workspace_bytes(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count,
                                          size_t* bytes) {
  return guard(
      [&] { *required(bytes, "bytes") = unwrap(plan).max_workspace_bytes(read_dims(dims, dim_count)); });
}

kiln_status kiln_plan_execute(const kiln_plan* plan, const kiln_tensor* tensors, size_t tensor_count,
                              kiln_stream stream, void* workspace, size_t workspace_bytes) {
  return guard([&] {
    llvm::SmallVector<TensorView, max_tensors> views;
    for (const kiln_tensor& tensor : array(tensors, tensor_count, max_tensors, "tensors"))
      views.push_back(read_tensor(tensor, views.size()));
    unwrap(plan).execute(List<TensorView>(views), stream, {workspace, workspace_bytes});
  });
}

kiln_status kiln_launch_create(const kiln_plan* plan, const kiln_dim* dims, size_t dim_count, int device,
                               kiln_launch** launch) {
  return create(launch, "launch", [&] { return unwrap(plan).prepare(read_dims(dims, dim_count), device); });
}

void kiln_launch_free(kiln_launch* launch) { delete launch; }

kiln_status kiln_launch_run(kiln_launch* launch, const void* const* addresses, size_t address_count,
                            kiln_stream stream, void* workspace, size_t workspace_bytes) {
  return guard([&] {
    required(launch, "launch")
        ->launch.run(array(addresses, address_count, max_tensors, "addresses"), stream,
                     {workspace, workspace_bytes});
  });
}

kiln_status kiln_launch_resize(kiln_launch* launch, const kiln_dim* dims, size_t dim_count) {
  return guard([&] { required(launch, "launch")->launch.resize(read_dims(dims, dim_count)); });
}

kiln_status kiln_launch_workspace_bytes(const kiln_launch* launch, size_t* bytes) {
  return guard([&] { *required(bytes, "bytes") = required(launch, "launch")->launch.workspace_bytes(); });
}
