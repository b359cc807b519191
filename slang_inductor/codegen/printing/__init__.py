"""Slang text for a kernel under a schedule of rows and columns."""
