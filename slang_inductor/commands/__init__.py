"""What `python -m slang_inductor` runs."""
