"""Complex numbers and Fourier transforms in real arithmetic, where ATen does not run."""
