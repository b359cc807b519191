"""Kernel + Schedule + Description to Slang text. Pure functions."""
