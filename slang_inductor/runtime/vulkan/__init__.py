"""The vulkan target. Kernels run in memory of our own, and a plan says what is copied."""
