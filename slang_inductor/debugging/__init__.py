"""Checks kernels as they run, for the option `check_kernels`."""
