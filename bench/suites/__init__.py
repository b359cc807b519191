"""The suites of `python -m bench`, and their cases."""
