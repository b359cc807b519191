"""Benchmarks of eager, Inductor and Slang side by side. See `python -m bench --help`."""
