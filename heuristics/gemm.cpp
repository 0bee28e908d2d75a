// The ranking rule for matrix products.
#include "heuristics/family.h"
#include "jit/engines/gemm/product.h"

namespace kiln {

void rank_gemm(Contest& contest) {
  const Product product(contest.group);
  if (contest.mode != Mode::fallback && contest.least(product.k()) > 0 &&
      contest.admits(engines::hopper_gemm)) {
    if (contest.typical(product.m()) <= 64) contest.offer(Choice(engines::hopper_split, {{"split", 2}}));
    contest.offer(Choice(engines::hopper_gemm, {{"n", 256}}));
    contest.offer(Choice(engines::hopper_gemm));
  }
  if (contest.admits(engines::general_gemm)) contest.offer(Choice(engines::general_gemm));
}

}  // namespace kiln
