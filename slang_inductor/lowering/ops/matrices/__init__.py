"""Matmul, convolution and attention as our own kernels. Only Vulkan lacks a vendor library."""
