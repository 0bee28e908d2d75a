// Completes the values of a graph's symbols.
#include "api/tuning/sizes.h"

#include <algorithm>

#include "jit/support/fail.h"
#include "jit/support/math.h"

namespace kiln::tuning {
namespace {

class Completion {
 public:
  explicit Completion(const Target& target) : symbols(target.symbols), graph_(target.request->def()) {
    // The far end of the last bucket, such as a batch of thousands of long caches, may fit no GPU.
    for (const Request::Bucketed& axis : target.request->bucketed())
      symbols[axis.symbol] = std::min(symbols[axis.symbol], 2 * axis.bounds.end()[-2]);
    for (const Node& node : graph_.nodes) {
      if (std::holds_alternative<AttentionOp>(node.op)) size_sequences(node);
    }
    for (int tensor = 0; tensor < std::ssize(graph_.tensors); ++tensor) pack(tensor);
  }

  std::vector<std::int64_t> symbols;

 private:
  std::int64_t value_of(const Expr& size) const {
    for (const int symbol : size.variables()) {
      if (symbols[symbol] != Target::unset) continue;
      fail(ErrorCode::invalid_argument, "{0} has no value; list one in \"dims\", or give --dim {0}=128",
           graph_.symbols[symbol]);
    }
    return size.evaluate(symbols);
  }

  void suggest(const Expr& size, std::int64_t value) {
    const auto symbol = size.as_variable();
    if (symbol && symbols[*symbol] == Target::unset) symbols[*symbol] = value;
  }

  void size_sequences(const Node& node) {
    using enum AttentionOp::Input;
    const auto has = [&](int input) { return node.inputs[input] != no_value; };
    const auto shape = [&](int input) -> const Shape& { return graph_.values[node.inputs[input]].shape; };
    const std::int64_t sequences =
        has(cu_seqlens_q) ? value_of(shape(cu_seqlens_q)[0]) - 1 : value_of(shape(q)[0]);
    if (has(cu_seqlens_kv)) suggest(shape(cu_seqlens_kv)[0], sequences + 1);
    if (has(seqlens_kv)) suggest(shape(seqlens_kv)[0], sequences);
    if (!has(page_table)) return;
    suggest(shape(page_table)[0], sequences);
    suggest(shape(k)[0], sequences * value_of(shape(page_table)[1]));
  }

  // Row-major, but for a contiguous axis that the graph puts elsewhere.
  void pack(int tensor) {
    const TensorDef& declared = graph_.tensors[tensor];
    const Shape& shape = graph_.shape_of(tensor);
    std::int64_t reach = 1;
    for (const bool is_contiguous : {true, false}) {
      for (std::size_t axis = shape.size(); axis-- > 0;) {
        const Expr& stride = declared.strides[axis];
        const std::int64_t extent = value_of(shape[axis]);
        if ((stride == 1) != is_contiguous) continue;
        suggest(stride, round_up(reach, std::max(declared.align * 8 / dtype_bits(declared.dtype), 1)));
        reach = std::max(reach, (stride * extent).evaluate(symbols));
      }
    }
  }

  const GraphDef& graph_;
};

}  // namespace

std::vector<std::int64_t> sizes_to_tune(const Target& target) { return Completion(target).symbols; }

}  // namespace kiln::tuning
