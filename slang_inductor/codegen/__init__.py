"""Kernel + Schedule + Capabilities to Slang text. Pure functions."""
