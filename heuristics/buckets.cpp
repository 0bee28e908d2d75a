// Divides the values of a problem's sizes into buckets.
#include "heuristics/buckets.h"

#include <algorithm>
#include <array>

#include "jit/fusion/chain.h"

namespace kiln {
namespace {

// A GEMM's best tile changes quickly with its rows and columns, and slowly with anything else.
constexpr std::array<std::int64_t, 17> fine{8,   16,   32,   64,   128,  192,  256,  384,       512,
                                            768, 1024, 1536, 2048, 3072, 4096, 8192, max_extent};
constexpr std::array<std::int64_t, 8> coarse{1, 4, 16, 64, 256, 1024, 4096, max_extent};
// The rows of all groups together.
constexpr std::array<std::int64_t, 7> packed{64, 256, 1024, 4096, 16384, 65536, max_extent};
// Attention splits its keys by how far the batch falls short of filling the GPU.
constexpr std::array<std::int64_t, 8> batches{1, 2, 4, 8, 16, 32, 64, max_extent};
constexpr std::array<std::int64_t, 8> lengths{1, 16, 64, 256, 1024, 4096, 16384, max_extent};
// A K of 0 has a bucket of its own, because no tensor map can describe it.
constexpr std::array<std::int64_t, 5> k_bounds{0, 256, 1024, 4096, max_extent};
constexpr std::array<std::int64_t, 1> whole{max_extent};

// So many sizes can have buckets before a BucketId overflows; later ones get none.
constexpr int most_bucketed = 12;

}  // namespace

Buckets::Buckets(const Problem& problem) : bounds_(problem.size_count, whole) {
  int bucketed = 0;
  const auto divide = [&](const Expr& extent, std::span<const std::int64_t> bounds) {
    for (const int size : extent.variables()) {
      if (bounds_[size].size() == 1 && bucketed++ < most_bucketed) bounds_[size] = bounds;
    }
  };
  for (const Node& node : problem.nodes) {
    if (kind_of(node) == FusionKind::matmul) divide(problem.values[node.inputs[0]].shape.back(), k_bounds);
  }
  for (const Node& node : problem.nodes) {
    if (const auto* grouped = std::get_if<GroupedMatmulOp>(&node.op);
        grouped != nullptr && grouped->form == GroupedMatmulOp::Form::packed_rows)
      divide(problem.values[node.outputs[0]].shape[0], packed);
    if (kind_of(node) == FusionKind::matmul) {
      const Shape& result = problem.values[node.outputs[0]].shape;
      for (std::size_t axis = result.size(); axis-- > 0;) {
        const bool is_matrix = axis + (result.end()[-2] == 1 ? 3 : 2) >= result.size();
        divide(result[axis], is_matrix ? std::span<const std::int64_t>(fine) : coarse);
      }
    } else if (attention_of(node.op) != nullptr) {
      const auto shape_of = [&](AttentionOp::Input which) -> const Shape& {
        return problem.values[node.inputs[which]].shape;
      };
      const bool is_paged = node.inputs[AttentionOp::page_table] != no_value;
      const bool is_packed = node.inputs[AttentionOp::cu_seqlens_q] != no_value;
      divide(shape_of(AttentionOp::q).end()[-3], lengths);
      divide(is_paged ? shape_of(AttentionOp::page_table)[1] : shape_of(AttentionOp::k).end()[-3], lengths);
      divide(shape_of(is_packed ? AttentionOp::cu_seqlens_q : AttentionOp::q)[0], batches);
    } else if (std::holds_alternative<ReduceOp>(node.op) && !is_row_reduction(problem, node)) {
      for (const Expr& extent : problem.values[node.inputs[0]].shape) divide(extent, coarse);
    }
  }
}

BucketId Buckets::locate(std::span<const std::int64_t> variables) const noexcept {
  BucketId bucket = 0;
  for (std::size_t size = 0; size < bounds_.size(); ++size) {
    const std::span<const std::int64_t> bounds = bounds_[size];
    bucket = bucket * bounds.size() +
             (std::lower_bound(bounds.begin(), bounds.end() - 1, variables[size]) - bounds.begin());
  }
  return bucket;
}

std::vector<SizeRange> Buckets::ranges(BucketId bucket) const {
  std::vector<SizeRange> ranges(bounds_.size());
  for (std::size_t size = bounds_.size(); size-- > 0;) {
    const std::span<const std::int64_t> bounds = bounds_[size];
    const std::size_t index = bucket % bounds.size();
    bucket /= bounds.size();
    const std::int64_t least = index == 0 ? 0 : bounds[index - 1] + 1;
    const bool is_open = index + 1 == bounds.size();
    ranges[size] = {least, bounds[index],
                    is_open ? std::max<std::int64_t>(2 * (least - 1), 4096) : bounds[index]};
  }
  return ranges;
}

}  // namespace kiln
