"""The rewrites of FX graphs that run under this backend. `pipeline.py` lists them."""
