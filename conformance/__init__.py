"""Compares the backend with eager, on PyTorch's own op samples and on drawn programs."""
