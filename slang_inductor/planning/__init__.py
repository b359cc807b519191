"""Regions, copies, lifetimes, heaps and barriers: pure data in, pure data out."""
