// Running a graph: the checked way (Plan::execute) and the bare way (Launch::run).
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "kiln/graph.h"

struct CUstream_st;

namespace kiln {

// The same type as cudaStream_t and CUstream.
using Stream = CUstream_st*;

// Stands for the calling thread's current device, or device 0 if it has none.
inline constexpr int current_device = -1;

// A tensor in device memory.
struct KILN_API TensorView {
  TensorView() = default;
  // Strides count elements, and default to row-major. Throws Error if the rank is over max_rank.
  TensorView(const void* address, DType type, List<std::int64_t> extents, List<std::int64_t> strides = {},
             int ordinal = current_device);

  const void* data = nullptr;
  DType dtype = DType::f32;
  int device = current_device;
  int rank = 0;
  std::array<std::int64_t, max_rank> shape{};
  std::array<std::int64_t, max_rank> stride{};
};

struct NamedView {
  std::string_view name;
  TensorView view;
};

// Device memory for a plan's intermediate results, aligned to 256 bytes. Its contents may be anything, and
// launches that can overlap need one each.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// A prepared parameter block, for one thread at a time. It keeps its plan's kernels alive.
class KILN_API Launch {
 public:
  Launch(Launch&& other) noexcept;
  Launch& operator=(Launch&& other) noexcept;
  ~Launch();

  // Takes the tensors' addresses in binding order, and checks only their number and alignment.
  void run(List<const void*> addresses, Stream stream, Workspace workspace = {});

  // Changes some symbols and keeps the kernels. Sizes that they cannot serve are refused, with no change.
  void resize(List<Dim> dims);

  std::size_t workspace_bytes() const;
  // The plan's name: "engine[knob=value,...]".
  const std::string& name() const;

 private:
  friend struct SessionAccess;
  struct KILN_HIDDEN State;
  explicit Launch(std::unique_ptr<State> state);
  std::unique_ptr<State> state_;
};

// A graph that is ready to run at any sizes. The first use of each bucket of sizes loads or compiles its
// kernels. Cheap to copy, safe to share between threads, and free to outlive its session.
class KILN_API Plan {
 public:
  // Checks every tensor against the graph, reads the symbols' values off them, and launches.
  void execute(List<TensorView> tensors, Stream stream, Workspace workspace = {}) const;
  void execute(List<NamedView> tensors, Stream stream, Workspace workspace = {}) const;

  // `dims` gives every symbol a value.
  Launch prepare(List<Dim> dims = {}, int device = current_device) const;

  std::size_t workspace_bytes(List<Dim> dims = {}) const;
  std::size_t workspace_bytes_for(List<TensorView> tensors) const;
  // Enough for all sizes up to `dims`.
  std::size_t max_workspace_bytes(List<Dim> dims) const;

  const Graph& graph() const;

 private:
  friend struct SessionAccess;
  struct KILN_HIDDEN State;
  explicit Plan(std::shared_ptr<State> state);
  std::shared_ptr<State> state_;
};

}  // namespace kiln
