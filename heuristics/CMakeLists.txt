kiln_layer(heuristics . USES engines)
