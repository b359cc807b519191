"""Rewrites from kernels to kernels. They all come before printing."""
