// Compiles and runs kernels with a fault planted in their source.
#include "test/simulated/planted.h"

#include <doctest/doctest.h>

#include "api/session/access.h"
#include "jit/launch/driver.h"
#include "kernel_src/embedded.h"
#include "test/simulated/cases.h"

namespace kiln::test {

bool simulates(Feature feature) {
  return has_gpu() && system_driver().is_simulated && present_gpu().has(feature);
}

Mutation Mutation::replacing(std::string_view header, std::string_view right, std::string_view wrong) {
  std::string text;
  for (const EmbeddedHeader& each : embedded_headers()) {
    if (each.path == header) text = each.text;
  }
  const std::size_t place = text.find(right);
  REQUIRE_MESSAGE(place != std::string::npos, std::string(header), " lacks ", std::string(right));
  return {header, text.replace(place, right.size(), wrong)};
}

void plant(ScratchCache& cache, const KernelCase& one, const Mutation& mutation) {
  std::vector<EmbeddedHeader> headers(embedded_headers().begin(), embedded_headers().end());
  for (EmbeddedHeader& each : headers) {
    if (each.path == mutation.header) each.text = mutation.text.c_str();
  }
  PlanRecord record = *SessionAccess::record(Session().plan(one.graph, {one.plan}), first_dims(one.graph));
  const std::vector<KernelSource> sources =
      emit_for(one.graph, one.plan, present_gpu().description()).sources;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    if (kernel_key(sources[i], headers) != record.kernels.at(i).key)
      record.kernels[i] = compile(sources[i], headers).kernel;
  }
  REQUIRE_FALSE(cache.open().put_plan(record));
}

std::string report_on(const KernelCase& one, const Mutation& mutation) {
  ScratchCache cache;
  plant(cache, one, mutation);
  try {
    return Trial(one.graph, first_dims(one.graph), one.options)
        .check(Session({.cache_dir = cache.folder}).plan(one.graph, {one.plan}))
        .message;
  } catch (const Error& error) {
    return error.what();
  }
}

}  // namespace kiln::test
