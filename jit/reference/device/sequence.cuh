// Where one sequence of an attention op lies in its tensors.
#pragma once

namespace kiln::reference {

struct Sequence {
  int batch;
  int first_query;  // 0 unless packed
  int queries;
  int first_key;  // 0 unless packed or padded on the left
  int keys;
  int repeats;        // the most times that it uses one page, and at least 1
  int key_start = 0;  // the keys of padding before first_key
};

}  // namespace kiln::reference
