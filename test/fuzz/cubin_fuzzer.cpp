// The cubin reader: any bytes are safe to pass.
#include "jit/compile/cubin.h"
#include "test/fuzz/fuzzer.h"

void kiln::try_input(std::string_view input) { parameter_sizes(input, "probe"); }
