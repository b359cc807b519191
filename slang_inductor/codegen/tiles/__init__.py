"""Matmul, convolution and attention: kernels whose groups multiply tiles in shared memory."""
