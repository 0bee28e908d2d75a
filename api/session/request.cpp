// Takes a graph to its problem, its buckets and its plan keys.
#include "api/session/request.h"

#include <algorithm>
#include <array>

#include "jit/launch/tables.h"
#include "jit/support/fail.h"
#include "kernel_src/embedded.h"

namespace kiln {
namespace {

constexpr std::size_t max_combinations = 100'000;

}  // namespace

Request::Request(Graph graph, std::string forced_name)
    : graph_(std::move(graph)),
      forced_name_(std::move(forced_name)),
      canonical_(canonicalize(def())),
      problem_key_(hash_fields({problem().text()})),
      buckets_(problem()) {
  for (int size = 0; size < problem().size_count && forced_name_.empty(); ++size) {
    const auto symbol = canonical_.variables[size].as_variable();
    expect(symbol.has_value(), "each size of a problem is a symbol of its graph");
    if (buckets_.bounds(size).size() > 1) bucketed_.push_back({*symbol, size, buckets_.bounds(size)});
  }
}

std::vector<std::int64_t> Request::cover(std::string_view symbol, std::int64_t first,
                                         std::int64_t last) const {
  std::span<const std::int64_t> bounds;
  for (const Bucketed& axis : bucketed_) {
    if (size_name(axis.size) == symbol) bounds = axis.bounds;
  }
  std::vector<std::int64_t> values = one_per_bucket(bounds, first, last);
  if (values.front() != first) values.insert(values.begin(), first);
  return values;
}

BucketId Request::bucket(Values symbols) const {
  if (!forced_name_.empty()) return 0;
  std::array<std::int64_t, max_symbols> sizes;
  const int count = problem().size_count;
  for (int size = 0; size < count; ++size) sizes[size] = canonical_.variables[size].evaluate(symbols);
  return buckets_.locate({sizes.data(), static_cast<std::size_t>(count)});
}

std::string Request::describe(BucketId bucket) const {
  return join(bucketed_, ",", [&](const Bucketed& axis) {
    const SizeRange range = ranges(bucket)[axis.size];
    const std::string least = fmt::format("{}={}", size_name(axis.size), range.least);
    if (range.most == max_extent) return least + "..";
    return range.most == range.least ? least : fmt::format("{}..{}", least, range.most);
  });
}

std::string Request::subject(BucketId bucket) const {
  const std::string sizes = describe(bucket);
  return sizes.empty() ? def().name : fmt::format("{} ({})", def().name, sizes);
}

const std::string& Request::size_name(int size) const {
  return def().symbols[canonical_.variables[size].as_variable().value()];
}

std::string Request::bounds(BucketId bucket) const {
  if (!forced_name_.empty()) return "";
  return join(ranges(bucket), ",",
              [](const SizeRange& range) { return fmt::format("{}..{}", range.least, range.most); });
}

std::string Request::concrete_sizes(Values symbols) const {
  return join(std::span(canonical_.variables).first(problem().size_count), ",",
              [&](const Expr& size) { return size.evaluate(symbols); });
}

Key Request::plan_key(BucketId bucket, const GpuProfile& gpu, Mode mode) const {
  const std::string choice = forced_name_.empty() ? fmt::format("mode {}", static_cast<int>(mode)) : "forced";
  return hash_fields(
      {problem_key_.hex(), std::to_string(bucket), choice, forced_name_, gpu.identity(), build_digest()});
}

Variant Request::bind(const Variant& variant) const {
  return rename(variant, canonical_.variables, std::ssize(def().symbols), canonical_.bindings,
                std::ssize(def().tensors));
}

std::shared_ptr<const Request> Request::without_constants() const {
  const auto& tensors = problem().tensors;
  if (std::none_of(tensors.begin(), tensors.end(), [](const TensorDef& tensor) { return tensor.constant; })) {
    return nullptr;
  }
  Graph plain = graph_;
  for (TensorDef& tensor : GraphAccess::def(plain).tensors) tensor.constant = false;
  return std::make_shared<Request>(std::move(plain), forced_name_);
}

std::optional<Request> stored_request(std::string_view graph_json, const Key& problem) {
  try {
    Request request(Graph::from_json(graph_json), "");
    if (request.problem_key() == problem) return request;
  } catch (const Error&) {
    // An op or a key of its graph has been retired.
  }
  return std::nullopt;
}

void for_each_combination(const Request& request, const std::vector<std::vector<std::int64_t>>& choices,
                          std::vector<std::int64_t> symbols, const std::function<void(Values)>& visit) {
  std::size_t count = 1;
  for (const auto& values : choices) {
    count *= values.size();
    if (count > max_combinations) {
      fail(ErrorCode::invalid_argument, "{}: these sizes span more than {} buckets; ask for fewer",
           request.def().name, max_combinations);
    }
  }
  for (std::size_t combination = 0; combination < count; ++combination) {
    std::size_t rest = combination;
    for (std::size_t axis = choices.size(); axis-- > 0; rest /= choices[axis].size()) {
      symbols[request.bucketed()[axis].symbol] = choices[axis][rest % choices[axis].size()];
    }
    visit(symbols);
  }
}

std::vector<std::int64_t> one_per_bucket(std::span<const std::int64_t> bounds, std::int64_t first,
                                         std::int64_t last) {
  std::vector<std::int64_t> values(std::lower_bound(bounds.begin(), bounds.end(), first),
                                   std::lower_bound(bounds.begin(), bounds.end(), last));
  values.push_back(last);
  return values;
}

}  // namespace kiln
