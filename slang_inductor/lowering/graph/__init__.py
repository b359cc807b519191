"""Puts kernels, buffers and ATen calls together as a program."""
