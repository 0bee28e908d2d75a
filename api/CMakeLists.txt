kiln_layer(session session USES heuristics cache)
kiln_layer(harness harness USES session reference)
