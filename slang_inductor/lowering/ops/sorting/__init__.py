"""Sorts, and the ops that sampling and the routing of experts take beside them."""
