// Attention. A block takes 64 queries of one head and up to 128 columns of V through the keys, 64 at a time.
#pragma once

#include "jit/reference/device/array.cuh"
#include "jit/reference/device/score_function.cuh"
#include "jit/reference/device/sequence.cuh"
#include "jit/reference/device/softmax.cuh"

namespace kiln::reference {

// Up to 64 queries of a sequence, or for dK and dV its keys.
struct RowTile {
  Sequence sequence;
  int first_row;
};

struct Attention {
  static constexpr const char* name = "Attention";
  static constexpr int block_columns = 2 * tile_size;

  struct Shared {
    Panels panels;
    // By key and row: a dot product, then its logit, then its unnormalized P. With the last two, from_left
    // is P's relative error.
    Sum cells[tile_size][tile_size + 1];
    Softmax softmax[tile_size];
    i64 k_start[tile_size];
    i64 v_start[tile_size];
    u64 largest_value;  // the bits of a double
  };

  // [batch or page, position, head, column]. A packed tensor has a batch stride of 0.
  Array q, k, v, qv, o;
  Array lse, largest_probability;   // [batch, head, position]
  Array q_scale, k_scale, v_scale;  // [batch, KV head]
  Array page_table, sinks, seed;
  ScoreProgram functions;
  const RowTile* tiles;
  i64 tile_count;
  Format operands;
  Format p_format;  // in the GEMM P V
  i64 window_left, window_right;
  bool bottom_right, lse_base2;
  double scale, softcap, dropout;

  // A block's part of a result.
  struct Part {
    RowTile tile;
    int head, first_column;
  };
  i64 parts_of(const Array& result) const {
    return tile_count * result.shape[2] * ((result.shape[3] + block_columns - 1) / block_columns);
  }
  Part part_of(const Array& result, i64 block) const {
    return {tiles[block % tile_count], static_cast<int>(block / tile_count % result.shape[2]),
            static_cast<int>(block / tile_count / result.shape[2] * block_columns)};
  }

  i64 blocks() const { return parts_of(o); }

  void operator()(i64 block, Shared& shared) const;

  // A query sees the keys from first_key() up to end_key().
  i64 diagonal(const Sequence& sequence, i64 query) const {
    return query + (bottom_right ? sequence.keys - sequence.queries : 0);
  }
  i64 first_key(const Sequence& sequence, i64 query) const {
    return window_left < 0 ? 0 : larger(0, diagonal(sequence, query) - window_left);
  }
  i64 end_key(const Sequence& sequence, i64 query) const {
    if (window_right < 0) return sequence.keys;
    return smaller(sequence.keys, diagonal(sequence, query) + window_right + 1);
  }
  bool sees(const Sequence& sequence, i64 query, i64 key) const {
    return key >= first_key(sequence, query) && key < end_key(sequence, query);
  }

  // Where a key's row starts in k or v.
  i64 key_start(const Array& array, const Sequence& sequence, i64 key, i64 head) const {
    i64 outer = sequence.batch, position = sequence.first_key + key;
    if (page_table.data != nullptr) {
      outer =
          page_table.bits(outer * page_table.stride[0] + position / array.shape[1] * page_table.stride[1]);
      position %= array.shape[1];
    }
    const i64 kv_head = head / (q.shape[2] / array.shape[2]);
    return outer * array.stride[0] + position * array.stride[1] + kv_head * array.stride[2];
  }

  Bounded scaled(Bounded x, const Array& factor, const Sequence& sequence, i64 head) const {
    if (factor.data == nullptr) return x;
    return times(x, factor.load(sequence.batch * factor.stride[0] +
                                head / (q.shape[2] / k.shape[2]) * factor.stride[1]));
  }

  Bounded capped(Bounded dot, Bounded factor) const {
    const Bounded score = times(dot, factor);
    if (softcap == 0) return score;
    return in_f32(softcap * tanh(score.value / softcap), score.error, tanh_relative_error);
  }

  struct Logit {
    Bounded value;
    Bounded slope;  // by the capped score
  };

  // Of a key that the window lets the query see.
  template <bool HasFunctions>
  Logit logit(const Sequence& sequence, i64 head, i64 query, i64 key, Bounded score) const {
    if constexpr (!HasFunctions) return {score, {1, 0}};
    const i64 indices[] = {sequence.batch, head, query, key, query + sequence.keys - sequence.queries};
    ScoreEvaluation evaluation(functions, indices, sequence.key_start);
    const Bounded visible = evaluation.is_visible();
    if (visible.value == 0 && visible.error == 0) return {{-infinity(), 0}, {0, 0}};
    const ScoreEvaluation::Term result = evaluation.logit(score);
    return {{result.value.value, visible.error > 0 ? infinity() : result.value.error}, result.slope};
  }

  // What dropout multiplies a probability by.
  double kept(const Sequence& sequence, i64 head, i64 query, i64 key) const {
    if (dropout == 0) return 1;
    const u32 draw = dropout_draw(seed.bits(0), seed.bits(1), sequence.batch * q.shape[2] + head, query, key);
    return draw < rint(dropout * 0x10000) ? 0 : 1 / (1 - dropout);
  }
};

// A task of its own, since the interpreter's memory is set aside for every thread that a GPU can hold.
struct AttentionWithFunctions : Attention {
  static constexpr const char* name = "AttentionWithFunctions";

  void operator()(i64 block, Shared& shared) const;
};

// The work of one block.
template <bool HasFunctions>
class AttentionBlock {
 public:
  AttentionBlock(const Attention& op, Attention::Shared& shared, const Attention::Part& part)
      : op_(op),
        shared_(shared),
        sequence_(part.tile.sequence),
        first_row_(part.tile.first_row),
        rows_(static_cast<int>(smaller(tile_size, sequence_.queries - first_row_))),
        head_(part.head),
        first_column_(part.first_column) {}

  void run() {
    const int begin = static_cast<int>(op_.first_key(sequence_, first_row_));
    const int end = static_cast<int>(larger(begin, op_.end_key(sequence_, first_row_ + rows_ - 1)));
    const PvBounds bounds = PvBounds::of(op_.p_format, end - begin, sequence_.repeats);
    PerThread<Sums> low, high;  // the two tiles of columns
    start();
    for (int first = begin; first < end; first += tile_size) {
      const int keys = static_cast<int>(smaller(tile_size, end - first));
      take_dot_products(first, keys);
      take_logits(first, keys);
      take_probabilities(keys);
      add_values(low, first_column_, first, keys, bounds);
      add_values(high, first_column_ + tile_size, first, keys, bounds);
    }
    store_columns(low, first_column_, bounds);
    store_columns(high, first_column_ + tile_size, bounds);
    if (first_column_ == 0) store_rows();
  }

 private:
  template <class Step>
  void each_row(Step step) const {
    each_thread([&](int row) {
      if (row < rows_) step(row, shared_.softmax[row]);
    });
  }

  template <class Step>
  void each_cell(int columns, Step step) const {
    each_thread([&](int thread) {
      const int row = thread % tile_size;
      if (row >= rows_) return;
      KILN_ROLLED
      for (int column = thread / tile_size; column < columns; column += block_threads / tile_size) {
        step(row, column, shared_.cells[column][row]);
      }
    });
  }

  // In shared memory, a rolled loop can go over them.
  void share(PerThread<Sums>& sums) const {
    each_thread([&](int thread) {
      sums[thread].each(thread,
                        [&](int row, int column, const Sum& sum) { shared_.cells[column][row] = sum; });
    });
  }

  // Where a row starts in an array whose positions and heads lie on these axes.
  i64 row_start(const Array& array, int row, int position_axis = 1, int head_axis = 2) const {
    const i64 position = sequence_.first_query + first_row_ + row;
    return sequence_.batch * array.stride[0] + position * array.stride[position_axis] +
           head_ * array.stride[head_axis];
  }

  Bounded scaled(Bounded x, const Array& factor) const { return op_.scaled(x, factor, sequence_, head_); }

  void start() const {
    each_row([&](int row, Softmax& softmax) {
      if (row == 0) shared_.largest_value = 0;
      softmax = Softmax::empty();
      if (op_.sinks.data != nullptr) softmax.add(op_.sinks[head_]);
    });
  }

  int terms() const {
    return static_cast<int>(op_.q.shape[3] + (op_.qv.data != nullptr ? op_.qv.shape[3] : 0));
  }

  void take_dot_products(int first, int keys) const {
    each_thread([&](int key) {
      if (key >= keys) return;
      shared_.k_start[key] = op_.key_start(op_.k, sequence_, first + key, head_);
      shared_.v_start[key] = op_.key_start(op_.v, sequence_, first + key, head_);
    });
    // The columns of qv and of v follow those of q and of k.
    const int head_size = static_cast<int>(op_.q.shape[3]);
    const Accumulation accumulation = Accumulation::of_products(terms(), op_.operands);
    const auto left = [&](int row, int i) {
      if (row >= rows_) return Term{};
      const Array& part = i < head_size ? op_.q : op_.qv;
      return term_of(part.load(row_start(part, row) + (i < head_size ? i : i - head_size) * part.stride[3]));
    };
    const auto right = [&](int key, int i) {
      if (key >= keys) return Term{};
      return term_of(i < head_size ? op_.k.load(shared_.k_start[key] + i * op_.k.stride[3])
                                   : op_.v.load(shared_.v_start[key] + (i - head_size) * op_.v.stride[3]),
                     accumulation.of_terms);
    };
    PerThread<Sums> dots;
    multiply_panels<LeftErrors::linear>(shared_.panels, dots, terms(), left, right);
    share(dots);
  }

  void take_logits(int first, int keys) const {
    const Bounded factor = scaled(scaled({op_.scale, 0}, op_.q_scale), op_.k_scale);
    const double drift = Accumulation::of_products(terms(), op_.operands).of_result;
    each_cell(keys, [&](int row, int key, Sum& cell) {
      Bounded logit{-infinity(), 0};
      if (op_.sees(sequence_, first_row_ + row, first + key)) {
        const Bounded score = op_.capped(cell.bounded(drift), factor);
        logit = op_.logit<HasFunctions>(sequence_, head_, first_row_ + row, first + key, score).value;
      }
      cell = {logit.value, static_cast<float>(p_error(logit)), 0};
    });
  }

  void take_probabilities(int keys) const {
    each_row([&](int row, Softmax& softmax) {
      for (int key = 0; key < keys; ++key) {
        softmax.key_max = fmax(softmax.key_max, shared_.cells[key][row].value);
        if (shared_.cells[key][row].value != -infinity()) ++softmax.keys;
      }
      softmax.raise_max(softmax.key_max);
    });
    each_cell(keys, [&](int row, int, Sum& cell) {
      cell.value = unnormalized_p(cell.value, shared_.softmax[row].row_max);
    });
    each_row([&](int row, Softmax& softmax) {
      for (int key = 0; key < keys; ++key)
        softmax.add(shared_.cells[key][row].value, shared_.cells[key][row].from_left);
    });
  }

  int columns_from(int first_column) const {
    return static_cast<int>(smaller(tile_size, op_.v.shape[3] - first_column));
  }

  void add_values(PerThread<Sums>& sums, int first_column, int first, int keys,
                  const PvBounds& bounds) const {
    const int columns = columns_from(first_column);
    if (columns <= 0) return;
    each_thread([&](int thread) {
      sums[thread].each(thread, [&](int row, int, Sum& sum) {
        const double rescale = row < rows_ ? shared_.softmax[row].rescale : 0;
        sum = {sum.value * rescale, static_cast<float>(sum.from_left * rescale * rescale),
               static_cast<float>(sum.from_right * rescale)};
      });
    });
    const auto left = [&](int row, int key) {
      if (row >= rows_) return Term{};
      const Sum& cell = shared_.cells[key][row];
      return term_of({cell.value * op_.kept(sequence_, head_, first_row_ + row, first + key), 0},
                     cell.from_left + bounds.roundoff);
    };
    const auto right = [&](int column, int key) {
      if (column >= columns) return Term{};
      const Term term = term_of(op_.v.load(shared_.v_start[key] + (first_column + column) * op_.v.stride[3]),
                                bounds.accumulation.of_terms);
      atomic_max(&shared_.largest_value, bit_cast<u64>(static_cast<double>(term.magnitude)));
      return term;
    };
    multiply_panels<LeftErrors::squared>(shared_.panels, sums, keys, left, right);
  }

  void store_columns(PerThread<Sums>& sums, int first_column, const PvBounds& bounds) const {
    share(sums);
    each_cell(columns_from(first_column), [&](int row, int column, const Sum& sum) {
      const Bounded mean = bounds.normalize(sum, shared_.softmax[row],
                                            bit_cast<double>(shared_.largest_value) / (1 - op_.dropout));
      op_.o.store(row_start(op_.o, row) + first_column + column, scaled(mean, op_.v_scale));
    });
  }

  void store_rows() const {
    each_row([&](int row, const Softmax& softmax) {
      const i64 place = row_start(op_.lse, row, 2, 1);
      op_.lse.store(place, softmax.log_sum_exp(op_.lse_base2));
      op_.largest_probability.store(place, softmax.largest_probability());
    });
  }

  const Attention& op_;
  Attention::Shared& shared_;
  Sequence sequence_;
  int first_row_, rows_, head_, first_column_;
};

inline void Attention::operator()(i64 block, Shared& shared) const {
  AttentionBlock<false>(*this, shared, part_of(o, block)).run();
}

inline void AttentionWithFunctions::operator()(i64 block, Shared& shared) const {
  AttentionBlock<true>(*this, shared, part_of(o, block)).run();
}

}  // namespace kiln::reference
