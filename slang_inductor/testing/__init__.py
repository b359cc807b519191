"""Regression tests for users' compiled graphs. `docs/regression-tests.md` describes them."""
