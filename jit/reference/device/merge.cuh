// Joins attention over two disjoint sets of keys: a softmax over the two LSEs.
#pragma once

#include "jit/reference/device/array.cuh"
#include "jit/reference/device/softmax.cuh"

namespace kiln::reference {

// Called for each column of each row, and once more for the row's LSE.
struct Merge {
  static constexpr const char* name = "Merge";

  bool base2;
  Array part_o[2], o;
  Array part_lse[2], lse;  // with their axes in the order of o's

  i64 columns() const { return o.shape[o.rank - 1]; }
  i64 count() const { return lse.count() * (columns() + 1); }

  void operator()(i64 index) const {
    const i64 row = index / (columns() + 1), column = index % (columns() + 1);
    Bounded logits[2];
    Softmax softmax = Softmax::empty();
    for (int part = 0; part < 2; ++part) {
      const Bounded logit = part_lse[part][row];
      logits[part] = base2 ? Bounded{logit.value / log2_e, logit.error / log2_e} : logit;
      softmax.add(logits[part]);
    }
    if (column == columns()) return lse.store(lse.offset(row), softmax.log_sum_exp(base2));

    Bounded sum{0, 0};
    for (int part = 0; part < 2; ++part) {
      // A part without keys counts for nothing, whatever its output holds.
      if (logits[part].value == -infinity()) continue;
      const double share = unnormalized_p(logits[part].value, softmax.row_max) / softmax.row_sum;
      const double relative = (1 + p_error(logits[part])) * (1 + softmax.mean_error()) - 1;
      const double error = isnan(share) ? 0 : share * relative + f32_smallest_normal;
      const Bounded term = times({share, error}, part_o[part][row * columns() + column]);
      sum = {sum.value + term.value, sum.error + term.error};
    }
    o.store(row * columns() + column, in_f32(sum.value, sum.error, reciprocal_relative_error));
  }
};

}  // namespace kiln::reference
