"""A compiled graph as a value: its buffers, sizes, kernels, calls of ATen, and their order."""
