// kiln show: all that the cache knows of one plan.
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringRef.h>

#include <cmath>

#include "api/cli/flags.h"
#include "api/cli/plan_details.h"
#include "api/cli/terminal.h"

namespace kiln::cli {
namespace {

void print_section(std::string_view title, Table rows) {
  print_line("");
  print_line(title);
  for (std::vector<std::string>& row : rows) row.emplace(row.begin());
  print_table(std::move(rows));
}

// A name reads "engine[knob=value,...]", with "+" between the parts of a partitioned graph.
void print_knobs(llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> parts;
  name.split(parts, '+');
  for (const llvm::StringRef part : parts) {
    const auto [engine, settings] = part.rtrim(']').split('[');
    llvm::SmallVector<llvm::StringRef> knobs;
    settings.split(knobs, ',', -1, /*KeepEmpty=*/false);
    Table rows;
    for (const llvm::StringRef knob : knobs)
      rows.push_back({knob.split('=').first.str(), knob.split('=').second.str()});
    if (!rows.empty()) print_section("Knobs of " + engine.str(), std::move(rows));
  }
}

void print_launch(const PlanDetails::Launch& launch, std::size_t number) {
  const KernelInfo& kernel = launch.kernel;
  Table resources{
      {"kernel", fmt::format("{}, {} bytes, by {}", kernel.key, kernel.bytes, launch.compiler)},
      {"resources", fmt::format("{} registers, {} bytes spilled, {} bytes of dynamic shared memory",
                                kernel.registers, kernel.spill_bytes, kernel.dynamic_smem)},
      {"grid", "[" + join(launch.grid) + "]"},
      {"block", fmt::format("{} threads, in clusters of {}", launch.shape.threads, launch.shape.cluster)},
      {"dependent launch", launch.shape.dependent ? "yes" : "no"}};
  print_section(fmt::format("Launch {}: {}", number, launch.entry),
                kernel.key.empty() ? Table{{"a call of the library, which chooses the kernels"}} : resources);

  Table parameters{{"OFFSET", "BYTES", "KIND", "NAME", "VALUE"}};
  for (const auto& [offset, bytes, kind, name, value] : launch.parameters) {
    parameters.push_back({std::to_string(offset), std::to_string(bytes), kind, name, value});
  }
  print_section(fmt::format("Parameters of launch {} ({} bytes)", number, launch.parameter_bytes),
                std::move(parameters));

  Table groups;
  for (const auto& [tensor, slots] : launch.tensor_patches)
    groups.push_back({"address of " + tensor, join(slots)});
  for (const auto& [symbol, slots] : launch.symbol_patches)
    groups.push_back({"value of " + symbol, join(slots)});
  print_section(fmt::format("Patch groups of launch {}", number), std::move(groups));
}

void print_details(const PlanDetails& details) {
  const PlanInfo& info = details.info;
  print_table({{"key", info.key + (info.stale ? " (stale: made by another build of Kiln)" : "")},
               {"plan", info.plan + (info.pinned ? " (pinned)" : "")},
               {"gpu", info.gpu},
               {"sizes", info.sizes.empty() ? "all" : info.sizes},
               {"time", show_time(info.time_us)},
               {"TFLOP/s", show_rate(info.tflops)},
               {"margin", show_margin(info.margin)},
               {"workspace", details.workspace_bytes + " bytes"}});
  print_lines("\nGraph\n" + details.graph);
  print_knobs(info.plan);
  for (std::size_t index = 0; index < details.launches.size(); ++index)
    print_launch(details.launches[index], index + 1);
  Table timings;
  for (const auto& [plan, sizes, gpu, time_us] : details.timings)
    timings.push_back({sizes, gpu, show_time(time_us)});
  print_section("Timings",
                timings.empty() ? Table{{"none; `kiln run` and `kiln warm --tune` measure one"}} : timings);
  Table rivals;
  for (const auto& [plan, sizes, gpu, time_us] : details.rivals)
    rivals.push_back({sizes, std::isinf(time_us) ? "ruled out" : show_time(time_us), plan});
  if (!rivals.empty()) print_section("Timings of other plans", std::move(rivals));
}

}  // namespace

ExitStatus show(const Invocation& invocation) {
  Flags flags;
  const bool& source = flags.toggle("source", "Print the source of the plan's kernels");
  const std::string key = flags.parse(invocation, {"KEY", 1, 1}).front();
  const PlanDetails details = read_details(flags.open_session(), key, source);
  if (flags.json()) {
    print_json(details);
  } else if (source) {
    for (const PlanDetails::Launch& launch : details.launches) print_lines(launch.source);
  } else {
    print_details(details);
  }
  return done;
}

}  // namespace kiln::cli
