// What the commands find, and how --json prints it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "api/cli/flags.h"
#include "api/model/config.h"
#include "api/tuning/trial.h"
#include "jit/launch/variant.h"
#include "kiln/session.h"

namespace kiln::cli {

struct Explained {
  Sizes sizes;
  Explanation explanation;
};

struct Measurement {
  Sizes sizes;
  std::string plan;
  std::optional<Verdict> verdict = {};  // with --check
  std::optional<double> time_us = {};   // unless the check failed
};

struct Finding {
  std::string topic;
  bool ok;
  std::string detail;
};

// A stored plan, with its expressions written in the graph's own names.
struct PlanDetails {
  struct Parameter {
    int offset, bytes;
    std::string kind, name, value;
  };
  struct Launch {
    KernelInfo kernel;
    std::string entry, compiler;
    std::vector<std::string> grid;
    LaunchShape shape;
    int parameter_bytes;
    std::vector<Parameter> parameters = {};
    // For a tensor or a symbol, what is rewritten when it changes.
    std::vector<std::pair<std::string, std::vector<std::string>>> tensor_patches = {}, symbol_patches = {};
    std::string source = {};  // with --source
  };
  struct Time {
    std::string plan, sizes, gpu;
    double time_us;  // infinite if it was ruled out
  };

  PlanInfo info;
  std::string graph;  // as JSON
  std::string workspace_bytes;
  std::vector<Launch> launches = {};
  std::vector<Time> timings = {};
  std::vector<Time> rivals = {};  // the other plans that were timed in its bucket
};

void print_json(const WarmResult& result, const std::vector<model::Skipped>& skipped);
void print_json(const std::vector<Graph>& graphs, const std::vector<model::Skipped>& skipped);
void print_json(const PlanDetails& details);
void print_json(const std::vector<Explained>& cases);
void print_json(const std::vector<Measurement>& measurements);
void print_json(const std::vector<Finding>& findings);
void print_json(const std::vector<PinInfo>& pins);
void print_json(const CacheContents& contents);
void print_json_removed(std::int64_t count);
// In constant memory.
void print_json_plans(const Session& session);

}  // namespace kiln::cli
