// Users' pins and timings are stored under the problem's key, so the text of a graph must never change. The
// files in golden/ use every op and attribute of Kiln 0.1, and their text and key are the ones that it gave.
#include "jit/support/file.h"
#include "jit/support/format.h"
#include "jit/support/hash.h"
#include "test/jit/graph/helpers.h"

namespace kiln {

TEST_CASE("the canonical text and the key of a graph stay as they were stored") {
  for (const std::string name : {"elementwise", "matmul", "attention"}) {
    CAPTURE(name);
    const std::string stem = fmt::format("{}/test/jit/graph/golden/{}", KILN_SOURCE_DIR, name);
    const Graph graph = Graph::from_file(stem + ".json");
    const std::string text = text_of(graph);
    CHECK(fmt::format("{}key {}\n", text, hash_fields({text}).hex()) == read_file(stem + ".txt", 1 << 20));
    check_round_trip(graph);
  }
}

}  // namespace kiln
