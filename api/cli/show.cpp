// kiln show: all that the cache knows of one plan.
#include <llvm/ADT/SmallVector.h>
#include <llvm/ADT/StringExtras.h>
#include <llvm/ADT/StringRef.h>
#include <cmath>
#include <string_view>
#include "api/cli/flags.h"
#include "api/cli/reports.h"
#include "api/cli/terminal.h"
#include "api/session/access.h"
#include "api/session/request.h"
#include "cache/format/variant_text.h"
#include "jit/launch/tables.h"
#include "jit/launch/vendor.h"
#include "jit/support/fail.h"

namespace kiln::cli {

namespace {

// A plan's tables, with a name for each tensor and variable that they refer to.
class NamedVariant {
 public:
  explicit NamedVariant(const PlanRecord& record)
      : request_(stored_request(record.graph, record.problem)),
        variant_(request_ ? request_->bind(record.variant) : record.variant) {
    if (request_) {
      tensors_ = request_->def().tensor_names;
      symbols_ = request_->def().symbols;
      return;
    }
    // Another build's can only be numbered.
    for (int index = 0; index < variant_.tensor_count; ++index) tensors_.push_back(fmt::format("#{}", index));
    for (int index = 0; index < variant_.variable_count; ++index)
      symbols_.push_back(fmt::format("${}", index));
  }

  const Variant& variant() const { return variant_; }
  std::string show(const Expr& expr) const { return expr.to_string(symbols_); }

  // "128,4096" becomes "m=128 n=4096".
  std::string name_sizes(const std::string& sizes) const {
    const std::vector<std::string_view> values = items_of(sizes);
    if (!request_ || std::ssize(values) != request_->problem().size_count) return sizes;
    int size = 0;
    return join(values, " ", [&](std::string_view value) {
      return fmt::format("{}={}", request_->size_name(size++), value);
    });
  }

  void add_tables(const Step& step, PlanDetails::Launch& launch) const {
    for (const Expr& extent : step.shape.grid) launch.grid.push_back(show(extent));
    for (const Slot& slot : step.table.slots) {
      launch.parameters.push_back({slot.offset, slot_bytes(slot.kind),
                                   std::string(slot_kinds.at(static_cast<std::size_t>(slot.kind))), slot.name,
                                   show(slot)});
    }
    for (int tensor = Location::workspace; tensor < std::ssize(tensors_); ++tensor) {
      auto group = slots_where(
          step, [&](const Slot& slot) { return has_location(slot.kind) && slot.location.tensor == tensor; });
      if (!group.empty()) launch.tensor_patches.emplace_back(tensor_name(tensor), std::move(group));
    }
    for (std::size_t symbol = 0; symbol < symbols_.size(); ++symbol) {
      const auto reads = [&](const auto& part) { return (variables_of(part) & variable_bit(symbol)) != 0; };
      auto group = slots_where(step, reads);
      if (reads(step.shape)) group.emplace_back("(grid)");
      if (!group.empty()) launch.symbol_patches.emplace_back(symbols_[symbol], std::move(group));
    }
  }

 private:
  template <class Belongs>
  static std::vector<std::string> slots_where(const Step& step, Belongs belongs) {
    std::vector<std::string> names;
    for (const Slot& slot : step.table.slots) {
      if (belongs(slot)) names.push_back(slot.name);
    }
    return names;
  }

  std::string tensor_name(int tensor) const {
    return tensor == Location::workspace ? "(workspace)" : tensors_[tensor];
  }

  std::string show(const Slot& slot) const {
    if (slot.kind == SlotKind::scalar)
      return fmt::format("{:#010x}", static_cast<std::uint32_t>(slot.value.evaluate({})));
    if (!has_location(slot.kind)) return show(slot.value);
    std::string text = tensor_name(slot.location.tensor);
    if (slot.location.byte_offset != 0) text += " + " + show(slot.location.byte_offset);
    if (slot.kind == SlotKind::address) return text;
    const auto list = [&](const std::vector<Expr>& exprs) {
      return join(exprs, ", ", [&](const Expr& each) { return show(each); });
    };
    return fmt::format("{}: extents [{}], byte strides [{}], box [{}], swizzle {}", text,
                       list(slot.map.extents), list(slot.map.byte_strides), list(slot.map.box),
                       slot.map.swizzle_bytes);
  }

  std::optional<Request> request_;
  Variant variant_;
  std::vector<std::string> tensors_, symbols_;
};

PlanDetails read_details(const Session& session, std::string_view key_prefix, bool with_source) {
  Store& store = SessionAccess::store(session);
  const Key key = store.resolve(key_prefix);
  const auto summary = store.summary(key);
  const auto record = store.find_plan(key);
  if (!summary || !record)
    fail(ErrorCode::storage, "the plan {} is damaged or gone; warming its graph rebuilds it", key.hex());

  const NamedVariant named(*record);
  PlanDetails details{SessionAccess::describe(*summary), record->graph,
                      named.show(named.variant().workspace_bytes)};
  std::size_t cubins = 0;
  for (const Step& step : named.variant().steps) {
    const bool is_cubin = step.vendor == nullptr;
    const Kernel& kernel =
        is_cubin ? record->kernels[step.kernel] : Kernel{.entry = std::string(step.vendor->function)};
    PlanDetails::Launch launch{.kernel = is_cubin ? details.info.kernels.at(cubins++) : KernelInfo{},
                               .entry = kernel.entry,
                               .compiler = kernel.compiler,
                               .shape = step.shape,
                               .parameter_bytes = step.table.bytes,
                               .source = with_source ? kernel.source : ""};
    named.add_tables(step, launch);
    details.launches.push_back(std::move(launch));
  }
  for (const Timing& timing : store.timings(record->problem)) {
    const PlanDetails::Time time{timing.plan, named.name_sizes(timing.sizes), timing.gpu, timing.time_us};
    if (timing.candidate == summary->candidate) {
      details.timings.push_back(time);
    } else if (timing.lies_in(record->gpu, record->bounds)) {
      details.rivals.push_back(time);
    }
  }
  return details;
}

void print_section(std::string_view title, Table rows) {
  print_line("");
  print_line(title);
  for (std::vector<std::string>& row : rows) row.emplace(row.begin());
  print_table(std::move(rows));
}

// A name reads "engine[knob=value,...]", with "+" between the parts of a partitioned graph, and "<=ROWS|"
// between the kernels that share a bucket.
void print_knobs(llvm::StringRef name) {
  llvm::SmallVector<llvm::StringRef> parts;
  llvm::SplitString(name, parts, "|+");
  for (const llvm::StringRef part : parts) {
    const auto [engine, settings] = part.split(']').first.split('[');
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
      {"PDL", launch.shape.dependent ? "yes" : "no"}};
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
