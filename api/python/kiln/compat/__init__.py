"""Other libraries' interfaces on Kiln's kernels, so that a program changes only its import."""
