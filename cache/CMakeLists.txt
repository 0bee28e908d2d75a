kiln_layer(cache . USES compile)
