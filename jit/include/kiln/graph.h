// Describes a computation: its tensors, with their dtypes and layouts, and the ops between them.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "kiln/dtype.h"
#include "kiln/error.h"
#include "kiln/export.h"
#include "kiln/list.h"

namespace kiln {

inline constexpr int max_rank = 8;

// An extent or a stride: a number, or a symbol whose value arrives at run time.
struct Size {
  Size(std::integral auto number) : value(static_cast<std::int64_t>(number)) {}
  Size(const char* symbol) : value(std::string(symbol)) {}
  Size(std::string symbol) : value(std::move(symbol)) {}

  std::variant<std::int64_t, std::string> value;
};

// The value of one symbol.
struct Dim {
  std::string_view symbol;
  std::int64_t value;
};

// For each symbol, the values to warm or run, in every combination.
using DimValues = std::map<std::string, std::vector<std::int64_t>, std::less<>>;

// An input, a constant or the result of an op. It belongs to the graph that returned it, and to its copies.
class Value {
  friend struct GraphAccess;
  Value(std::uint64_t graph, int index) : graph_(graph), index_(index) {}

  std::uint64_t graph_;
  int index_;
};

struct InputOptions {
  int align = 0;          // of the address and strides, in bytes; 0: up to 16, as the fixed strides allow
  bool constant = false;  // nothing has written it since the stream was last synchronised
};

struct OutputOptions {
  std::vector<Size> stride = {};  // in elements; empty: row-major, or that of the aliased input
  int align = 0;
  std::string alias = {};  // the input that this output overwrites
};

enum class Reduction { sum, max, amax, min, mean };

// The corner of the score matrix that the diagonal starts from.
enum class Causal { none, top_left, bottom_right };

// Where a score lies. `query` and `key` count from the first that the sequence uses, past any padding.
// `diagonal` is the key that lines up with the query when the last of each do.
enum class ScoreIndex { batch, head, query, key, diagonal };

struct AttentionOptions {
  Causal causal = Causal::none;
  std::int64_t window_left = -1;  // keys kept on each side of the diagonal; -1 is unbounded
  std::int64_t window_right = -1;
  std::optional<double> scale = {};  // default: 1 / sqrt(head size)
  double softcap = 0;                // 0: none
  bool lse_base2 = false;
  std::optional<Value> cu_seqlens_q = {}, cu_seqlens_kv = {}, seqlens_kv = {}, page_table = {}, sinks = {};
  std::optional<Value> q_scale = {}, k_scale = {}, v_scale = {};
  std::optional<Value> seqlens_q = {}, kv_starts = {};
  std::optional<Value> qv = {};  // a second part of the queries, whose keys are v
  // These broadcast to [batch, heads, queries, keys], and may be computed from Graph::score_index. A score is
  // scaled, capped, added to `bias`, and then replaced by `score_function`, which reads it as Graph::score. A
  // key is hidden where `mask` or `mask_function` is 0.
  std::optional<Value> bias = {}, score_function = {}, mask = {}, mask_function = {};
  double dropout = 0;              // the chance that a probability is dropped
  std::optional<Value> seed = {};  // for dropout: two i32
};

// Results that no output depends on are never computed.
struct AttentionResult {
  Value o;
  Value lse;
  Value probability_amax;
};

struct MergedAttention {
  Value o;
  Value lse;
};

struct AttentionGradients {
  Value dq;
  Value dk;
  Value dv;
  Value dsinks;                // of no elements where there are no sinks
  std::optional<Value> dbias;  // where there is a bias, and the sequences are not packed
};

// How a tensor of block scales lies in memory. `swizzled` is the 128 x 4 tiling of Blackwell's libraries.
enum class ScaleLayout { linear, swizzled };

struct Quantized {
  Value data;
  Value scales;
};

// A pointwise function of the user's: `float name(float, ...)`, as CUDA source or else as LTO-IR.
struct DeviceFunction {
  std::string name;
  std::string source = {};
  std::string lto_ir = {};
};

// How many bits of its f32 operands a GEMM must use. TF32 has 11, and runs on tensor cores.
enum class Precision { f32, tf32 };

// What a graph's kernels must keep to. Constraints are part of the plan key.
struct Constraints {
  int max_sms = 0;               // 0: all of them
  bool batch_invariant = false;  // a row's bits depend neither on the other rows nor on their number
};

struct GraphDef;

// Each method checks its own rule at once. It throws Error (invalid_graph) and leaves the graph as it was.
class KILN_API Graph {
 public:
  explicit Graph(std::string name = "graph");
  Graph(const Graph& other);
  Graph(Graph&& other) noexcept;
  Graph& operator=(Graph other) noexcept;
  ~Graph();

  // `origin` starts every error message; from_file uses the path.
  static Graph from_json(std::string_view text, std::string_view origin = "graph");
  static Graph from_file(const std::string& path);
  std::string to_json() const;

  const std::string& name() const;
  // The names of the tensors in binding order: inputs, then outputs, as declared.
  std::vector<std::string> tensor_names() const;

  const DimValues& dims() const;
  void set_dims(std::string_view symbol, std::vector<std::int64_t> values);

  const Constraints& constraints() const;
  void set_constraints(const Constraints& constraints);

  // Strides count elements, and default to row-major.
  Value input(std::string_view name, DType dtype, List<Size> shape, List<Size> stride = {},
              const InputOptions& options = {});
  void output(std::string_view name, Value value, DType dtype, const OutputOptions& options = {});
  Value constant(double number);
  // Each element's index along `axis`, as an integer. The symbols of `shape` are those of inputs.
  Value iota(List<Size> shape, int axis);

  // Views, as in NumPy. One extent of `shape` may be -1. A sliced axis has a fixed extent.
  Value reshape(Value x, List<Size> shape);
  Value transpose(Value x, List<int> axes);
  Value slice(Value x, int axis, std::int64_t start, std::int64_t stop, std::int64_t step = 1);
  Value concat(List<Value> parts, int axis);
  // As numpy.take, but an index outside the axis gives NaN, or -1 among integers.
  Value gather(Value x, Value indices, int axis);
  // The input `x`, with `updates` where a gather would read. An index outside the axis writes nothing. It
  // works in place, so the result must be an output whose alias is `x`, and no other op may read either.
  Value scatter(Value x, Value indices, Value updates, int axis);

  Value matmul(Value a, Value b, Precision precision = Precision::f32);
  // One GEMM for each group. The ranks choose the form, and rows of no group are 0:
  //   a [m, k],    b [g, k, n], offsets [g + 1] -> [m, n]     group i has rows offsets[i] to offsets[i + 1]
  //   a [g, m, k], b [g, k, n], counts [g]      -> [g, m, n]  group i has its first counts[i] rows
  //   a [m, k],    b [k, n],    offsets [g + 1] -> [g, m, n]  the offsets divide k, as in a weight gradient
  // In the first two, `bias` is [g, n] and is added to each group's rows.
  Value grouped_matmul(Value a, Value b, Value offsets, std::optional<Value> bias = {});

  // data x scales, where `block` is the extent that shares a scale on each axis; 0 is the whole axis. With no
  // block, the scales broadcast as in NumPy.
  Value dequantize(Value data, Value scales, List<std::int64_t> block = {},
                   ScaleLayout layout = ScaleLayout::linear);
  Quantized quantize(Value x, List<std::int64_t> block, DType dtype, DType scale_dtype);

  // Any pointwise op by its name in graph files. Operands broadcast as in NumPy.
  Value pointwise(std::string_view op, List<Value> operands);
  Value add(Value a, Value b) { return pointwise("add", {a, b}); }
  Value sub(Value a, Value b) { return pointwise("sub", {a, b}); }
  Value mul(Value a, Value b) { return pointwise("mul", {a, b}); }
  Value div(Value a, Value b) { return pointwise("div", {a, b}); }
  Value relu(Value x) { return pointwise("relu", {x}); }
  Value gelu(Value x) { return pointwise("gelu", {x}); }
  Value silu(Value x) { return pointwise("silu", {x}); }
  // `a` where the condition is not 0, and `b` elsewhere.
  Value select(Value condition, Value a, Value b) { return pointwise("select", {condition, a, b}); }
  Value cast(Value x, DType dtype);
  Value call(const DeviceFunction& function, List<Value> operands);

  // No axes means all of them. They are dropped, or with `keepdims` get extent 1.
  Value reduce(Value x, Reduction kind, List<int> axes = {}, bool keepdims = false);

  // The arguments of attention's score and mask functions. Only pointwise ops may read them.
  Value score();
  Value score_index(ScoreIndex axis);

  AttentionResult sdpa(Value q, Value k, Value v, const AttentionOptions& options = {});
  // `o` and `lse` are what sdpa gave for the same options, and `d_o` is the gradient of `o`.
  AttentionGradients sdpa_backward(Value q, Value k, Value v, Value o, Value d_o, Value lse,
                                   const AttentionOptions& options = {}, bool deterministic = false);
  // Joins attention over two disjoint sets of keys.
  MergedAttention sdpa_merge(MergedAttention a, MergedAttention b, bool lse_base2 = false);

 private:
  friend struct GraphAccess;
  std::unique_ptr<GraphDef> def_;
};

}  // namespace kiln
