"""Slang text to a cubin, a SPIR-V module or a shared library, cached on disk."""
