"""Devices with memory of their own: heaps, tables, copies and residency, for any graphics API."""
