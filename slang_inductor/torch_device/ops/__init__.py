"""What each ATen op does on the device. Every module has a table of `KERNELS`."""
