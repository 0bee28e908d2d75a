// The host's side of api/libexec/checker.cpp.
#include "api/tuning/checker.h"

namespace kiln::tuning {
namespace {

// For making the tensors and computing the reference, which only a broken machine takes so long over.
constexpr std::chrono::minutes longest_chore(30);

}  // namespace

Checker::Checker(const std::string& cache_dir, int device, const Graph& graph, List<Dim> dims)
    : opening_{"open", cache_dir, std::to_string(device), graph.to_json()},
      deadline_(timeout_setting("KILN_CHECK_TIMEOUT", std::chrono::seconds(30))) {
  for (const auto& [symbol, value] : dims)
    opening_.insert(opening_.end(), {std::string(symbol), std::to_string(value)});
}

std::optional<std::string> Checker::fault_of(const std::string& plan) {
  std::string fault;
  try {
    if (!helper_ || helper_->has_ended()) helper_.emplace("kiln-checker").call(opening_, longest_chore);
    helper_->call({"load", plan}, longest_chore);
    try {
      fault = helper_->call({"run"}, deadline_).at(0);
    } catch (const HelperFailure& failure) {
      fault = failure.what();
    }
    if (fault.empty()) fault = helper_->call({"verify"}, longest_chore).at(0);
  } catch (const Error&) {
    helper_.reset();
    throw;
  }
  if (fault.empty()) return std::nullopt;
  // The plan may have damaged anything in that process.
  helper_.reset();
  return fault;
}

}  // namespace kiln::tuning
