// What Plan::execute accepts, and what it says about the rest.
#include "jit/graph/graph_def.h"
#include "test/api/session/rig.h"

namespace kiln {
namespace {

enum Binding { x, w, bias, y };
using Views = std::vector<TensorView>;

void check_refused(const Plan& plan, const Views& views, std::string_view words) {
  check_rejects(ErrorCode::invalid_argument, words, [&] { plan.execute(views, nullptr, ample_workspace()); });
}

TEST_CASE_FIXTURE(Rig, "a tensor that breaks its declaration is rejected before anything is loaded") {
  const Plan plan = plan_of(layer.graph());
  const auto rejects = [&](std::string_view words, void (*change)(Views&)) {
    Views views = views_of(layer, 128);
    change(views);
    check_refused(plan, views, words);
  };
  rejects("linear takes 4 tensors (x, w, bias, y), but was given 3", [](Views& v) { v.pop_back(); });
  rejects("w: the dtype is f16, but the graph declares bf16", [](Views& v) { v[w].dtype = DType::f16; });
  rejects("x: the rank is 3, but the graph declares the shape [m, 128]", [](Views& v) { v[x].rank = 3; });
  rejects("x: the rank is 1000", [](Views& v) { v[x].rank = 1000; });
  rejects("y: the shape is [127, 256], but the graph declares [m = 128, 256]",
          [](Views& v) { --v[y].shape[0]; });
  rejects("bias: the shape is [255]", [](Views& v) { --v[bias].shape[0]; });
  rejects("m is -1", [](Views& v) { v[x].shape[0] = v[y].shape[0] = -1; });
  rejects("m is 2147482625", [](Views& v) { v[x].shape[0] = v[y].shape[0] = max_extent + 1; });
  rejects("y: the row stride is 260 elements, but the graph declares 256",
          [](Views& v) { v[y].stride[0] = 260; });
  rejects("y: the row stride is 1 element,", [](Views& v) { v[y].stride = {1, 128}; });
  rejects("bias: the stride is 0 elements", [](Views& v) { v[bias].stride[0] = 0; });
  rejects("x: the address 0x1002 is not a multiple of the 16",
          [](Views& v) { v[x].data = fake_address(0x1002); });
  rejects("declare \"align\": 8", [](Views& v) { v[y].data = fake_address(0x1008); });
  rejects("bias: the address is null", [](Views& v) { v[bias].data = nullptr; });
  rejects("y: it has the address of x", [](Views& v) { v[y].data = v[x].data; });
  rejects("w: it is on device 1, but x is on device 0", [](Views& v) { v[w].device = 1; });
  rejects("there is no device 7",
          [](Views& v) { v[x].device = v[w].device = v[bias].device = v[y].device = 7; });
  CHECK(recorder.libraries == 0);
  CHECK(recorder.launches.empty());
}

TEST_CASE("a view's own arguments are checked") {
  CHECK(TensorView(nullptr, DType::f32, {2, 3, 4}).stride == std::array<std::int64_t, max_rank>{12, 4, 1});
  check_rejects(ErrorCode::invalid_argument, "9 axes",
                [] { return TensorView(nullptr, DType::f32, std::vector<std::int64_t>(9, 1)); });
  check_rejects(ErrorCode::invalid_argument, "2 extents but 1 strides", [] {
    return TensorView(nullptr, DType::f32, {2, 3}, {1});
  });
}

TEST_CASE_FIXTURE(Rig, "tensors bind by name in any order") {
  const Plan plan = plan_of(layer.graph(), {"hopper_gemm"});
  const Views views = views_of(layer, 128);
  std::vector<NamedView> named{{"y", views[y]}, {"x", views[x]}, {"bias", views[bias]}, {"w", views[w]}};
  plan.execute(named, nullptr);
  plan.execute(views, nullptr);
  CHECK(recorder.launches.at(0) == recorder.launches.at(1));

  const auto call = [&] { plan.execute(named, nullptr); };
  named[2].name = "bais";
  check_rejects(ErrorCode::invalid_argument, "did you mean \"bias\"?", call);
  named[2].name = "x";
  check_rejects(ErrorCode::invalid_argument, "x is given twice", call);
  named.erase(named.begin() + 2);
  check_rejects(ErrorCode::invalid_argument, "the tensor bias is missing", call);
}

TEST_CASE_FIXTURE(Rig, "one row may have any stride, and no rows any address") {
  const Plan plan = plan_of(layer.graph(), {"hopper_gemm"});
  Views views = views_of(layer, 1);
  plan.execute(views, nullptr);
  views[x].stride[0] = 3;
  views[y].stride[0] = -7;
  plan.execute(views, nullptr);
  CHECK(recorder.launches.at(0) == recorder.launches.at(1));

  views = views_of(layer, 0);
  views[x].data = views[y].data = nullptr;
  views[x].stride = {0, 0};
  plan.execute(views, nullptr);
  CHECK(recorder.launches.size() == 2);
}

TEST_CASE_FIXTURE(Rig, "symbolic strides are read off the tensors, and keep their rules") {
  Graph graph("strided");
  graph.output("y", graph.relu(graph.input("x", DType::f32, {"m", 64}, {"from", 1})), DType::f32,
               {.stride = {"to", 1}});
  const Plan plan = plan_of(graph);
  const auto views = [](std::int64_t m, std::int64_t from, std::int64_t to) {
    return Views{TensorView(tensor_address(0), DType::f32, {m, 64}, {from, 1}),
                 TensorView(tensor_address(1), DType::f32, {m, 64}, {to, 1})};
  };
  plan.execute(views(5, 0, 68), nullptr);
  plan.prepare({{"m", 5}, {"from", 0}, {"to", 68}}).run(addresses_of(views(5, 0, 68)), nullptr);
  CHECK(recorder.launches.at(0) == recorder.launches.at(1));
  CHECK_NOTHROW(plan.execute(views(1, -3, 1), nullptr));

  check_refused(plan, views(5, 65, 64),
                "x: the row stride is 65 elements, which is not a multiple of the 16");
  check_refused(plan, views(5, -64, 64), "from is -64");
  check_refused(plan, views(5, 64, 60), "y: the row stride is 60 elements, so its elements overlap");
  check_refused(plan, views(5, 64, 0), "overlap");
  check_refused(plan, views(1 << 30, std::int64_t{1} << 50, 64), "x: at these sizes it spans more than");
  check_rejects(ErrorCode::invalid_argument, "overlap", [&] {
    plan.prepare({{"m", 5}, {"from", 0}, {"to", 60}});
  });
}

TEST_CASE_FIXTURE(Rig, "the symbolic strides of a backward pass's packed tensors keep their rule") {
  Graph graph("backward");
  const Value x = graph.input("x", DType::f16, {"tokens", 2, 64}, {"token", "head", 1});
  const Value lse = graph.input("lse", DType::f32, {2, "tokens"}),
              offsets = graph.input("cu", DType::i32, {3});
  graph.output(
      "dq", graph.sdpa_backward(x, x, x, x, x, lse, {.cu_seqlens_q = offsets, .cu_seqlens_kv = offsets}).dq,
      DType::f16);
  const Plan plan = plan_of(graph);
  const auto views = [](std::int64_t token, std::int64_t head) {
    return Views{TensorView(tensor_address(0), DType::f16, {9, 2, 64}, {token, head, 1}),
                 TensorView(tensor_address(1), DType::f32, {2, 9}),
                 TensorView(tensor_address(2), DType::i32, {3}),
                 TensorView(tensor_address(3), DType::f16, {9, 2, 64})};
  };
  check_refused(plan, views(128, 0),
                "x: the head stride is 0 elements, but a packed tensor's must be at least");
  check_refused(plan, views(64, 576), "x: the token stride is 64 elements");
  check_refused(plan, views(132, 64), "must be a multiple of 16 bytes");
}

TEST_CASE_FIXTURE(Rig, "an output with a fixed stride overlaps once its rows are too long") {
  Graph graph("padded");
  graph.output("y", graph.relu(graph.input("x", DType::f32, {2, "n"}, {64, 1})), DType::f32,
               {.stride = {64, 1}});
  check_refused(plan_of(graph),
                {TensorView(tensor_address(0), DType::f32, {2, 65}, {64, 1}),
                 TensorView(tensor_address(1), DType::f32, {2, 65}, {64, 1})},
                "an output needs at least 65");
}

TEST_CASE_FIXTURE(Rig, "an alias has its input's address") {
  Graph graph("in_place");
  graph.output("y", graph.relu(graph.input("x", DType::f32, {"m", 64})), DType::f32, {.alias = "x"});
  const Plan plan = plan_of(graph);
  const TensorView view(tensor_address(0), DType::f32, {5, 64});
  plan.execute({view, view}, nullptr);
  CHECK(recorder.launches.size() == 1);
  check_refused(plan, {view, TensorView(tensor_address(1), DType::f32, {5, 64})}, "it overwrites x");
}

TEST_CASE_FIXTURE(Rig, "a plan asks for its workspace, and checks the one that it gets") {
  Graph graph("total");
  const Value rows = graph.input("x", DType::f32, {"m", 64});
  graph.output("y", graph.div(rows, graph.reduce(rows, Reduction::sum, {0})), DType::f32);
  const Plan plan = plan_of(graph);
  const Views views{TensorView(tensor_address(0), DType::f32, {4, 64}),
                    TensorView(tensor_address(1), DType::f32, {4, 64})};
  const std::size_t bytes = plan.workspace_bytes({{"m", 4}});
  REQUIRE(bytes > 0);
  CHECK(plan.workspace_bytes_for(views) == bytes);
  Launch launch = plan.prepare({{"m", 4}});
  CHECK(launch.workspace_bytes() == bytes);

  char* memory = static_cast<char*>(ample_workspace().data);
  const auto rejects = [&](Workspace workspace, std::string_view words) {
    check_rejects(ErrorCode::invalid_argument, words, [&] { plan.execute(views, nullptr, workspace); });
    check_rejects(ErrorCode::invalid_argument, words,
                  [&] { launch.run(addresses_of(views), nullptr, workspace); });
  };
  rejects({}, "the workspace has 0 bytes");
  rejects({nullptr, bytes}, "the workspace has 0 bytes");
  rejects({memory, bytes - 1}, "but these sizes need");
  rejects({memory + 128, bytes}, "not a multiple of 256");
  CHECK(recorder.launches.empty());
  plan.execute(views, nullptr, {memory, bytes});
  CHECK(recorder.launches.size() > 1);

  std::size_t most = 0;
  for (std::int64_t m = 0; m <= 300; ++m) most = std::max(most, plan.workspace_bytes({{"m", m}}));
  CHECK(plan.max_workspace_bytes({{"m", 300}}) == most);
}

TEST_CASE_FIXTURE(
    Rig, "a context that cannot hold a plan's cluster gets the next plan, and the cache keeps the first") {
  const Linear wide{.n = 4096, .k = 4096};
  const std::vector<TensorView> views = views_of(wide, 256);
  const auto launched_cluster = [&] { return recorder.launches.back().cluster.value_or(1); };
  plan_of(wide.graph()).execute(views, nullptr, ample_workspace());
  const unsigned usual = launched_cluster();
  REQUIRE(usual > 1);

  recorder.largest_cluster = 1;
  plan_of(wide.graph()).execute(views, nullptr, ample_workspace());
  CHECK(launched_cluster() == 1);
  plan_of(wide.graph()).prepare({{"m", 256}}).run(addresses_of(views), nullptr, ample_workspace());
  CHECK(recorder.launches.size() == 3);

  recorder.largest_cluster = 16;
  plan_of(wide.graph()).execute(views, nullptr, ample_workspace());
  CHECK(launched_cluster() == usual);
}

}  // namespace
}  // namespace kiln
