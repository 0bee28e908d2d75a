// The results of the commands as JSON. These field names are promises.
#include "api/cli/reports.h"

#include <cstdio>
#include <nlohmann/json.hpp>

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;

// As ASCII, so that no character of a name can reach a terminal as a command.
std::string dump(const Json& value) { return value.dump(-1, ' ', true, Json::error_handler_t::replace); }

void print_object(const Json& object) { std::puts(dump(object).c_str()); }

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json encode(const Graph& graph) { return Json::parse(graph.to_json()); }

Json encode(const Sizes& sizes) {
  Json object = Json::object();
  for (const Dim& dim : sizes) object[std::string(dim.symbol)] = dim.value;
  return object;
}

Json encode(const KernelInfo& kernel) {
  return {{"key", kernel.key},
          {"bytes", kernel.bytes},
          {"registers", kernel.registers},
          {"spill_bytes", kernel.spill_bytes},
          {"dynamic_smem", kernel.dynamic_smem}};
}

Json encode(const Explanation::Candidate& candidate) {
  return {{"plan", candidate.plan}, {"launches", candidate.launches}};
}

Json encode(const Explanation::Declined& declined) {
  return {{"engine", declined.engine}, {"reason", declined.reason}};
}

Json encode(const model::Skipped& part) { return {{"name", part.name}, {"reason", part.reason}}; }

Json encode(const Measurement& measurement) {
  Json object{{"plan", measurement.plan},
              {"dims", encode(measurement.sizes)},
              {"time_us", or_null(measurement.time_us)},
              {"passed", nullptr}};
  if (const auto& verdict = measurement.verdict) {
    object.update({{"passed", verdict->passed}, {"worst_error", verdict->worst}});
    if (!verdict->passed) object["fault"] = verdict->message;
  }
  return object;
}

Json encode(const PlanDetails::Parameter& parameter) {
  return {{"offset", parameter.offset},
          {"bytes", parameter.bytes},
          {"kind", parameter.kind},
          {"name", parameter.name},
          {"value", parameter.value}};
}

Json encode(const PlanDetails::Time& time) {
  return {{"plan", time.plan}, {"sizes", time.sizes}, {"gpu", time.gpu}, {"time_us", time.time_us}};
}

Json encode(const PinInfo& pin) {
  return {{"key", pin.key}, {"name", pin.name},   {"plan", pin.plan},
          {"gpu", pin.gpu}, {"sizes", pin.sizes}, {"fault", pin.fault.empty() ? Json() : Json(pin.fault)}};
}

// These hold lists of the above.
Json encode(const PlanInfo& plan);
Json encode(const Explained& explained);
Json encode(const PlanDetails::Launch& launch);

template <class Items>
Json encode_all(const Items& items) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(encode(item));
  return array;
}

Json encode(const PlanInfo& plan) {
  return {{"key", plan.key},
          {"name", plan.name},
          {"plan", plan.plan},
          {"gpu", plan.gpu},
          {"sizes", plan.sizes},
          {"time_us", or_null(plan.time_us)},
          {"tflops", or_null(plan.tflops)},
          {"margin", or_null(plan.margin)},
          {"stale", plan.stale},
          {"pinned", plan.pinned},
          {"kernels", encode_all(plan.kernels)}};
}

Json encode(const Explained& explained) {
  return {{"dims", encode(explained.sizes)},
          {"plans", encode_all(explained.explanation.plans)},
          {"declined", encode_all(explained.explanation.declined)}};
}

Json encode(const PlanDetails::Launch& launch) {
  Json groups{{"tensors", Json::object()}, {"symbols", Json::object()}};
  for (const auto& [name, slots] : launch.tensor_patches) groups["tensors"][name] = slots;
  for (const auto& [name, slots] : launch.symbol_patches) groups["symbols"][name] = slots;
  Json object{{"kernel", launch.kernel.key},
              {"entry", launch.entry},
              {"compiler", launch.compiler},
              {"grid", launch.grid},
              {"threads", launch.shape.threads},
              {"cluster", launch.shape.cluster},
              {"dependent", launch.shape.dependent},
              {"parameter_bytes", launch.parameter_bytes},
              {"parameters", encode_all(launch.parameters)},
              {"patch_groups", groups}};
  if (!launch.source.empty()) object["source"] = launch.source;
  return object;
}

}  // namespace

void print_json(const WarmResult& result, const std::vector<model::Skipped>& skipped) {
  print_object({{"compiled", result.compiled},
                {"hits", result.hits},
                {"timed", result.timed},
                {"plans", encode_all(result.plans)},
                {"skipped", encode_all(skipped)}});
}

void print_json(const std::vector<Graph>& graphs, const std::vector<model::Skipped>& skipped) {
  print_object({{"graphs", encode_all(graphs)}, {"skipped", encode_all(skipped)}});
}

void print_json(const PlanDetails& details) {
  Json object = encode(details.info);
  object.update({{"graph", Json::parse(details.graph)},
                 {"workspace_bytes", details.workspace_bytes},
                 {"launches", encode_all(details.launches)},
                 {"timings", encode_all(details.timings)},
                 {"rivals", encode_all(details.rivals)}});
  print_object(object);
}

void print_json(const std::vector<Explained>& cases) {
  Json object = encode(cases.front());
  object["other_dims"] = encode_all(std::span(cases).subspan(1));
  print_object(object);
}

void print_json(const std::vector<Measurement>& measurements) {
  print_object({{"results", encode_all(measurements)}});
}

void print_json(const std::vector<Finding>& findings) {
  Json object;
  for (const Finding& finding : findings)
    object[finding.topic] = {{"ok", finding.ok}, {"detail", finding.detail}};
  print_object(object);
}

void print_json(const std::vector<PinInfo>& pins) { print_object({{"pins", encode_all(pins)}}); }

void print_json(const CacheContents& contents) {
  print_object({{"plans", contents.plans},
                {"timings", contents.timings},
                {"pins", contents.pins},
                {"damage", contents.damage}});
}

void print_json_removed(std::int64_t count) { print_object({{"removed", count}}); }

void print_json_plans(const Session& session) {
  // The opening waits for the first plan, so that a cache that cannot be read prints nothing.
  constexpr const char* opening = "{\"plans\":[";
  bool opened = false;
  session.list([&](const PlanInfo& plan) {
    std::printf("%s%s", std::exchange(opened, true) ? "," : opening, dump(encode(plan)).c_str());
  });
  std::printf("%s]}\n", opened ? "" : opening);
}

}  // namespace kiln::cli
