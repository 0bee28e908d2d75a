// Asks cuBLASLt for its algorithms, and names them as plans.
#include "api/tuning/vendor_plans.h"

#include <array>
#include <cstring>

#include "jit/engines/emit.h"
#include "jit/engines/gemm/cublaslt.h"
#include "jit/engines/partition.h"
#include "jit/launch/slots.h"

namespace kiln::tuning {
namespace {

constexpr int most_suggestions = 4;

// The library looks only at the addresses' alignment.
VendorCall call_of(const Driver& driver, const Step& step, Values symbols) {
  std::array<ParamLine, max_param_bytes / sizeof(ParamLine)> params{};
  for (const Slot& slot : step.table.slots)
    SlotWriter(slot).write(driver, symbols, reinterpret_cast<const void*>(unused_address), params.data());
  VendorCall call;
  std::memcpy(&call, params.data(), sizeof call);
  return call;
}

}  // namespace

std::vector<std::string> vendor_plans(Machine& machine, const Request& request, Values symbols,
                                      const GpuProfile& gpu, const std::string& own) {
  const Partition parts = partition(request.problem());
  std::vector<std::vector<Choice>> plans;
  for (std::size_t group = 0; group < parts.groups.size(); ++group) {
    if (engines::cublaslt.declines(parts.groups[group], gpu)) continue;
    std::vector<Choice> probe = parse_plan(own);
    probe[group] = Choice(engines::cublaslt);
    for (const Step& step : request.bind(emit_plan(request.problem(), gpu, plan_name(probe)).variant).steps) {
      if (step.kind != StepKind::cublaslt) continue;
      const Vendor& library = machine.vendor();
      const auto algorithms = library.suggest(call_of(machine.driver(), step, symbols), most_suggestions);
      if (plans.size() < algorithms.size()) plans.resize(algorithms.size(), parse_plan(own));
      for (std::size_t place = 0; place < algorithms.size(); ++place)
        plans[place][group] = cublaslt_choice(library.version(), algorithms[place]);
    }
  }
  std::vector<std::string> names;
  names.reserve(plans.size());
  for (const std::vector<Choice>& plan : plans) names.push_back(plan_name(plan));
  return names;
}

}  // namespace kiln::tuning
