"""Runs the loop bodies of a fused node, and records them as a kernel of the IR."""
