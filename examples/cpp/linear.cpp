// Embeds Kiln: builds y = relu(x w) for any number of rows, and runs it in both ways.
#include <cuda_runtime_api.h>
#include <kiln/session.h>

#include <algorithm>
#include <cstdint>
#include <iostream>
#include <memory>
#include <vector>

namespace {

constexpr auto bf16 = kiln::DType::bf16;
constexpr std::int64_t m = 128;
constexpr std::int64_t k = 4096;
constexpr std::int64_t n = 14336;

// As the bits of a bf16.
constexpr std::uint16_t one = 0x3f80;
constexpr std::uint16_t sum_of_k_ones = 0x4580;

using DeviceMemory = std::unique_ptr<void, decltype(&cudaFree)>;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

DeviceMemory allocate(std::size_t bytes) {
  void* address = nullptr;
  check(cudaMalloc(&address, bytes));
  return {address, cudaFree};
}

DeviceMemory ones(std::size_t count) {
  const std::vector<std::uint16_t> values(count, one);
  DeviceMemory memory = allocate(count * sizeof one);
  check(cudaMemcpy(memory.get(), values.data(), count * sizeof one, cudaMemcpyHostToDevice));
  return memory;
}

bool is_right(const DeviceMemory& y) {
  std::vector<std::uint16_t> values(m * n);
  check(cudaMemcpy(values.data(), y.get(), values.size() * sizeof one, cudaMemcpyDeviceToHost));
  return std::count(values.begin(), values.end(), sum_of_k_ones) == m * n;
}

kiln::Graph linear_layer() {
  kiln::Graph graph("linear");
  auto x = graph.input("x", bf16, {"m", k});
  auto w = graph.input("w", bf16, {k, n}, {1, k});
  graph.output("y", graph.relu(graph.matmul(x, w)), bf16);
  return graph;
}

bool run(const kiln::Graph& graph) {
  const DeviceMemory x = ones(m * k), w = ones(k * n), y = ones(m * n), next_y = ones(m * n);
  cudaStream_t stream = nullptr;

  kiln::Session session;  // the default cache
  kiln::Plan plan = session.plan(graph);
  const std::size_t bytes = plan.workspace_bytes({{"m", m}});
  const DeviceMemory scratch = allocate(bytes);
  const kiln::Workspace workspace{scratch.get(), bytes};

  // Checks each tensor against the graph, and reads m off them.
  const kiln::TensorView x_view(x.get(), bf16, {m, k});
  const kiln::TensorView w_view(w.get(), bf16, {k, n}, {1, k});
  const kiln::TensorView y_view(y.get(), bf16, {m, n});
  plan.execute({x_view, w_view, y_view}, stream, workspace);

  // Prepared once, then run by addresses alone.
  kiln::Launch launch = plan.prepare({{"m", m}});
  launch.run({x.get(), w.get(), next_y.get()}, stream, workspace);

  const bool right = is_right(y) && is_right(next_y);
  std::cout << "Ran " << launch.name() << ": the results are " << (right ? "right" : "wrong") << ".\n";
  return right;
}

void warm_for_h100(const kiln::Graph& graph) {
  const kiln::Session session({.gpu = "h100"});
  const kiln::WarmResult result = session.warm({graph}, {.dims = {{"m", {m}}}});
  std::cout << "There is no GPU here, so the graph was warmed for an h100: " << result.plans.at(0).plan
            << "\nKernels compiled: " << result.compiled << ". Plans found in the cache: " << result.hits
            << ".\n";
}

}  // namespace

int main() try {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) return run(linear_layer()) ? 0 : 1;
  warm_for_h100(linear_layer());
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
