// kiln-checker: the helper process that tries plans against the reference for api/tuning/checker.cpp.
//
//   request                                                 reply
//   "open", cache's folder, device, graph, (symbol, value)...
//   "load", plan
//   "run"                                                   the fault, or nothing
//   "verify"                                                where the results are wrong, or nothing
#include <optional>

#include "api/tuning/trial.h"
#include "jit/launch/device_handles.h"
#include "jit/support/fail.h"
#include "jit/support/process.h"
#include "kiln/session.h"

namespace kiln {
namespace {

std::vector<Dim> dims_of(const Message& opening) {
  std::vector<Dim> dims;
  for (std::size_t i = 4; i + 1 < opening.size(); i += 2)
    dims.push_back({opening[i], std::stoll(opening[i + 1])});
  return dims;
}

class Examination {
 public:
  explicit Examination(const Message& opening)
      : opening_(opening),
        scope_(system_machine(), std::stoi(opening.at(2))),
        session_({.cache_dir = opening.at(1)}),
        graph_(Graph::from_json(opening.at(3))),
        dims_(dims_of(opening_)),
        trial_(graph_, dims_) {}

  void load(const std::string& name) {
    plan_ = session_.plan(graph_, {name});
    plan_->prepare(dims_);
  }

  std::string run() {
    try {
      trial_.run(plan_.value());
      return {};
    } catch (const OutOfDeviceMemory&) {
      throw;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::device) throw;
      return error.what();
    }
  }

  std::string verify() {
    const Verdict verdict = trial_.verify();
    return verdict.passed ? "" : verdict.message;
  }

 private:
  const Message opening_;  // holds the symbols of dims_
  const ContextScope scope_;
  const Session session_;
  const Graph graph_;
  const std::vector<Dim> dims_;
  Trial trial_;
  std::optional<Plan> plan_;
};

}  // namespace
}  // namespace kiln

int main() {
  using namespace kiln;
  std::optional<Examination> examination;
  serve_host([&](const Message& request) -> Message {
    const std::string& command = request.at(0);
    if (command == "run") return {examination.value().run()};
    if (command == "verify") return {examination.value().verify()};
    if (command == "load") {
      examination.value().load(request.at(1));
    } else {
      examination.emplace(request);
    }
    return {};
  });
}
