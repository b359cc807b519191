"""Makes kernels for single ops: written straight in the IR, or lowered as a graph is."""
