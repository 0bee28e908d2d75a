// Checks many plans at once: on the GPU against the reference, or without one through the compiler.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "api/tuning/trial.h"
#include "jit/engines/emit.h"
#include "kiln/graph.h"

namespace kiln::test {

struct KernelCase {
  Graph graph;
  std::string plan = {};  // empty: the rule's first choice
  TrialOptions options = {};
};

// Each graph with each plan.
std::vector<KernelCase> on_each(const std::vector<Graph>& graphs, const std::vector<std::string>& plans,
                                const TrialOptions& options = {});

Problem problem_of(const Graph& graph);
// An empty plan is the rule's first choice.
EmittedPlan emit_for(const Graph& graph, const std::string& plan, const std::string& gpu = "h100");

// The first value of each of the graph's dims.
std::vector<Dim> first_dims(const Graph& graph);

std::vector<std::vector<double>> outputs_of(Trial& trial, const Graph& graph);

// The number in an environment variable, such as KILN_SWEEP_DRAWS.
int number_in(const char* variable, int otherwise);

// One profile of each architecture that has no wgmma.
inline constexpr const char* other_gpus[] = {"a100", "l40s", "b200", "rtx5090"};

// Runs each case at the first value of each of its graph's dims, in parallel, and reports every fault. With
// `profile`, the plans are that GPU's: its rule ranks them, and they must keep to its limits. They are still
// compiled for the GPU present. Without a GPU, under --no-skip, this only warms the cache for an H100.
void check_on_gpu(const std::vector<KernelCase>& cases, const std::string& profile = "");

// Compiles each case's kernels, and reports any error, warning or spill.
void check_compiles(const std::vector<KernelCase>& cases, const std::string& gpu = "h100");

// The plans that the rule offers at the first value of each of the graph's dims, best first.
std::vector<std::string> ranked_plans(const Graph& graph, const std::string& gpu = "h100");
Choice first_choice(const Graph& graph, const std::string& gpu = "h100");

// The plans that the rule leaves to the tuner, for a graph of fixed sizes.
std::vector<std::string> unproven_plans(const Graph& graph, const std::string& gpu);

// Every plan that the rule offers for GEMMs of this layout, over a wide grid of sizes. `epilogue` makes
// the epilogue for m rows and n columns.
using EpilogueMaker = std::function<std::function<Value(Graph&, Value)>(std::int64_t m, std::int64_t n)>;
std::set<std::string> offered_gemms(const std::string& layout, const EpilogueMaker& epilogue = {});

}  // namespace kiln::test
