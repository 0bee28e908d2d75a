// Attention's gradients, from the O and LSE that it is given:
//   P = exp(logit - LSE)    dS = P (dO V' - dO.O) logit'    dQ = dS K    dK = dS' Q    dV = P' dO
#pragma once

#include "jit/reference/device/attention.cuh"

namespace kiln::reference {

// exp(logit - lse), where `lse` is in base e. A row without keys has no probabilities.
inline Bounded probability_of(Bounded logit, Bounded lse) {
  if (logit.value == -infinity() || lse.value == -infinity()) return {0, 0};
  const double value = exp(logit.value - lse.value);
  return {value, value * (p_error({logit.value, logit.error + lse.error}) + exp_relative_error(lse.value))};
}

// What each row brings to the other tasks: delta = dO.O, and its LSE in base e. Called for each row.
struct GradientRows {
  static constexpr const char* name = "GradientRows";

  Array o, d_o;  // [batch, head, position, column]
  Array lse;     // [batch, head, position], as are the results, which are dense
  Array delta, natural_lse;
  bool lse_base2;

  void operator()(i64 row) const {
    const Accumulation accumulation = Accumulation::serial(static_cast<double>(o.shape[3]));
    const i64 o_start = o.offset(row, 3), d_o_start = d_o.offset(row, 3);
    double sum = 0, error = 0;
    KILN_ROLLED
    for (i64 column = 0; column < o.shape[3]; ++column) {
      const Term a = term_of(o.load(o_start + column * o.stride[3]));
      const Term b = term_of(d_o.load(d_o_start + column * d_o.stride[3]), accumulation.of_terms);
      sum += a.value * b.value;
      error += a.error * b.magnitude + a.magnitude * b.error;
    }
    delta.store(row, in_f32(sum, error, accumulation.of_result));
    natural_lse.store(row, times(lse[row], {lse_base2 ? 1 / log2_e : 1, 0}));
  }
};

// Called for each head.
struct SinkGradient {
  static constexpr const char* name = "SinkGradient";

  Array sinks, delta, natural_lse, result;
  const Sequence* sequences;
  i64 sequence_count;

  void operator()(i64 head) const {
    double sum = 0, magnitude = 0, error = 0, rows = 0;
    for (const Sequence* sequence = sequences; sequence != sequences + sequence_count; ++sequence) {
      const i64 first = sequence->batch * delta.stride[0] + head * delta.stride[1] + sequence->first_query;
      KILN_ROLLED
      for (i64 row = first; row < first + sequence->queries; ++row) {
        const Bounded term = times(probability_of(sinks[head], natural_lse.load(row)), delta.load(row));
        sum -= term.value;
        magnitude += fabs(term.value);
        error += term.error;
      }
      rows += sequence->queries;
    }
    const Accumulation accumulation = Accumulation::tree(rows);
    result.store(head, in_f32(sum, error + accumulation.of_terms * magnitude, accumulation.of_result));
  }
};

// One of dQ, dK, dV and the bias's gradient for each score. A block owns 64 of its rows, of one head, and up
// to 128 columns. It goes through the other side of the score matrix 64 at a time: the keys for dQ, and else
// the queries of each head of the group.
struct AttentionGradient {
  static constexpr const char* name = "AttentionGradient";
  enum Kind { dq, dk, dv, dbias };

  struct Shared {
    Panels panels;
    // By the other side's index and the block's own: an element of P or dS, with its error in from_left.
    Sum cells[tile_size][tile_size + 1];
  };

  Kind kind;
  Attention forward;  // for q, k, v, the mask and the logits. Its tiles are those of the result's rows
  Array d_o, delta, natural_lse;
  Array result;  // the bias's is [batch, position, head, key], and starts as 0

  // The bias's gradient is written as it is computed, whatever its width.
  i64 blocks() const {
    return kind == dbias ? forward.tile_count * result.shape[2] : forward.parts_of(result);
  }

  void operator()(i64 block, Shared& shared) const;
};

struct AttentionGradientWithFunctions : AttentionGradient {
  static constexpr const char* name = "AttentionGradientWithFunctions";

  void operator()(i64 block, Shared& shared) const;
};

// The work of one block.
template <bool HasFunctions>
class GradientBlock {
 public:
  GradientBlock(const AttentionGradient& op, AttentionGradient::Shared& shared, const Attention::Part& part)
      : op_(op),
        forward_(op.forward),
        shared_(shared),
        sequence_(part.tile.sequence),
        owns_queries_(op.kind == AttentionGradient::dq || op.kind == AttentionGradient::dbias),
        head_(part.head),
        first_column_(part.first_column),
        own_(span_from(part.tile.first_row, owns_queries_ ? sequence_.queries : sequence_.keys)) {}

  void run() {
    const int group = static_cast<int>(forward_.q.shape[2] / forward_.k.shape[2]);
    const int heads = owns_queries_ ? 1 : group;
    const i64 begin = first_seen(), end = larger(begin, end_seen());
    accumulation_ = Accumulation::of_products(static_cast<double>((end - begin) * heads), forward_.operands);
    PerThread<Sums> low, high;  // the two tiles of columns
    for (query_head_ = head_ * heads; query_head_ < (head_ + 1) * heads; ++query_head_) {
      key_head_ = query_head_ / group;
      for (i64 first = begin; first < end; first += tile_size) {
        other_ = span_from(first, end);
        take_probabilities();
        if (op_.kind != AttentionGradient::dv) take_score_gradients();
        if (op_.kind == AttentionGradient::dbias) continue;
        accumulate(low, first_column_);
        accumulate(high, first_column_ + tile_size);
      }
    }
    if (op_.kind == AttentionGradient::dbias) return;
    store(low, first_column_);
    store(high, first_column_ + tile_size);
  }

 private:
  // Queries or keys of the sequence.
  struct Span {
    int first, count;
  };
  // Some rows of one head of a tensor.
  struct Rows {
    const Array* array;
    i64 start;
    int count;

    Term term(int row, int column, double of_terms = 0) const {
      if (row >= count || column >= array->shape[3]) return {};
      return term_of(array->load(start + row * array->stride[1] + column * array->stride[3]), of_terms);
    }
  };

  static Span span_from(i64 first, i64 end) {
    return {static_cast<int>(first), static_cast<int>(smaller(tile_size, end - first))};
  }
  Span queries() const { return owns_queries_ ? own_ : other_; }
  Span keys() const { return owns_queries_ ? other_ : own_; }

  // The range of the other side that the block's rows meet.
  i64 first_seen() const {
    if (owns_queries_) return forward_.first_key(sequence_, own_.first);
    if (forward_.window_right < 0) return 0;
    return larger(0, own_.first - forward_.window_right - forward_.diagonal(sequence_, 0));
  }
  i64 end_seen() const {
    if (owns_queries_) return forward_.end_key(sequence_, own_.first + own_.count - 1);
    if (forward_.window_left < 0) return sequence_.queries;
    return smaller(sequence_.queries,
                   own_.first + own_.count + forward_.window_left - forward_.diagonal(sequence_, 0));
  }

  Rows rows_of(const Array& array, i64 position, int count, int head) const {
    return {&array, sequence_.batch * array.stride[0] + position * array.stride[1] + head * array.stride[2],
            count};
  }
  Rows query_rows(const Array& array) const {
    return rows_of(array, sequence_.first_query + queries().first, queries().count, query_head_);
  }
  Rows key_rows(const Array& array) const {
    return rows_of(array, sequence_.first_key + keys().first, keys().count, key_head_);
  }

  Bounded of_query(const Array& array, int query) const {
    return array.load(sequence_.batch * array.stride[0] + query_head_ * array.stride[1] +
                      sequence_.first_query + query);
  }

  // Calls visit(query, key, dot product, cell) for each pair of the tile.
  template <class Visit>
  void each_dot(const Array& by_query, const Array& by_key, Visit visit) const {
    const Rows left = query_rows(by_query), right = key_rows(by_key);
    const int head_size = static_cast<int>(by_query.shape[3]);
    const Accumulation accumulation = Accumulation::of_products(head_size, forward_.operands);
    PerThread<Sums> dots;
    multiply_panels<LeftErrors::linear>(
        shared_.panels, dots, head_size, [&](int row, int i) { return left.term(row, i); },
        [&](int row, int i) { return right.term(row, i, accumulation.of_terms); });
    each_thread([&](int thread) {
      // A copy that a rolled loop can index.
      const Sums mine = dots[thread];
      KILN_ROLLED
      for (int i = 0; i < Sums::side * Sums::side; ++i) {
        const int query = Sums::row(thread, i / Sums::side), key = Sums::column(thread, i % Sums::side);
        if (query >= left.count || key >= right.count) continue;
        visit(queries().first + query, keys().first + key, mine.at[i].bounded(accumulation.of_result),
              owns_queries_ ? shared_.cells[key][query] : shared_.cells[query][key]);
      }
    });
  }

  // A kernel rounds P and dS to 16 bits, before or after the scale, and may make dS from the rounded P.
  Sum cell_of(Bounded x) const {
    // Errors are squared in f32, where a smaller one would vanish.
    const double underflow = fmax(forward_.operands.spacing(0) / 2, 0x1p-60) * fmax(1, 1 / forward_.scale);
    return {x.value, static_cast<float>(x.error + forward_.operands.roundoff() * fabs(x.value) + underflow),
            0};
  }

  // P after dropout for dV, and else P times the slope of its logit.
  void take_probabilities() const {
    each_dot(forward_.q, forward_.k, [&](int query, int key, Bounded dot, Sum& cell) {
      cell = {};
      if (!forward_.sees(sequence_, query, key)) return;
      const Bounded score = forward_.capped(dot, {forward_.scale, 0});
      const Attention::Logit logit = forward_.logit<HasFunctions>(sequence_, query_head_, query, key, score);
      if (logit.value.value == -infinity()) return;
      const Bounded lse = of_query(op_.natural_lse, query);
      const bool is_hidden_whole = HasFunctions && forward_.functions.changes_scores() && lse.value < -0x1p22;
      if (is_hidden_whole) return;
      Bounded p = probability_of(logit.value, lse);
      if (op_.kind == AttentionGradient::dv) {
        cell = cell_of(after_dropout(p, query, key));
        return;
      }
      if constexpr (HasFunctions) p = times(p, logit.slope);
      if (op_.kind != AttentionGradient::dbias && forward_.softcap != 0) {
        const Bounded squashed{score.value / forward_.softcap, score.error / forward_.softcap};
        const Bounded square = times(squashed, squashed);
        p = times(p, in_f32(1 - square.value, square.error, f32_roundoff));
      }
      cell = cell_of(p);
    });
  }

  Bounded after_dropout(Bounded x, int query, int key) const {
    return forward_.dropout == 0 ? x : times(x, {forward_.kept(sequence_, query_head_, query, key), 0});
  }

  void take_score_gradients() const {
    each_dot(op_.d_o, forward_.v, [&](int query, int key, Bounded dot, Sum& cell) {
      if (!forward_.sees(sequence_, query, key)) return;
      const Bounded dp = after_dropout(dot, query, key), mean = of_query(op_.delta, query);
      const Bounded difference = in_f32(dp.value - mean.value, dp.error + mean.error, f32_roundoff);
      cell = cell_of(times({cell.value, cell.from_left}, difference));
      if (op_.kind != AttentionGradient::dbias) return;
      op_.result.store(rows_of(op_.result, query, 1, head_).start + sequence_.first_key + key,
                       {cell.value, cell.from_left});
    });
  }

  void accumulate(PerThread<Sums>& sums, int first_column) const {
    if (first_column >= op_.result.shape[3]) return;
    const Rows rows = owns_queries_ ? key_rows(forward_.k)
                                    : query_rows(op_.kind == AttentionGradient::dk ? forward_.q : op_.d_o);
    const auto left = [&](int own, int other) {
      if (own >= own_.count) return Term{};
      return term_of({shared_.cells[other][own].value, shared_.cells[other][own].from_left});
    };
    const auto right = [&](int column, int other) {
      return rows.term(other, first_column + column, accumulation_.of_terms);
    };
    multiply_panels<LeftErrors::squared>(shared_.panels, sums, other_.count, left, right);
  }

  // As in the forward pass, the cells' errors are independent of what they multiply and add in squares, and
  // what they have in common scales the result.
  void store(PerThread<Sums>& sums, int first_column) const {
    const i64 first = own_.first + (owns_queries_ ? sequence_.first_query : sequence_.first_key);
    const i64 start = rows_of(op_.result, first, own_.count, head_).start + first_column;
    const double scale = op_.kind == AttentionGradient::dv ? 1 : forward_.scale;
    const double common = forward_.operands.roundoff() + accumulation_.of_result;
    each_thread([&](int thread) {
      sums[thread].each(thread, [&](int row, int column, const Sum& sum) {
        if (row >= own_.count || first_column + column >= op_.result.shape[3]) return;
        const double carried = sum.from_right + independent_deviations * sqrt(1.0 * sum.from_left);
        op_.result.store(start + row * op_.result.stride[1] + column,
                         in_f32(sum.value * scale, carried * scale, common));
      });
    });
  }

  const AttentionGradient& op_;
  const Attention& forward_;
  AttentionGradient::Shared& shared_;
  Sequence sequence_;
  bool owns_queries_;
  int head_, first_column_;
  Span own_, other_{};
  int query_head_ = 0, key_head_ = 0;
  Accumulation accumulation_{};
};

inline void AttentionGradient::operator()(i64 block, Shared& shared) const {
  GradientBlock<false>(*this, shared, forward.part_of(result, block)).run();
}

inline void AttentionGradientWithFunctions::operator()(i64 block, Shared& shared) const {
  GradientBlock<true>(*this, shared, forward.part_of(result, block)).run();
}

}  // namespace kiln::reference
