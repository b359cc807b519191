"""The torch device that `device()` registers, and the eager ops that run on it."""
