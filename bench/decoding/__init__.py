"""Decoding, with weights of 16 and of 4 bits."""
