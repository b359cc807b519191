"""The benchmarks' kernels, built by AMD's and Intel's own compilers. Nothing runs."""
