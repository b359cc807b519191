"""Devices whose kernels work on torch's own memory: cpu and cuda."""
