"""Ops that read a few elements for each result: sampling, resizing, bags and windows."""
