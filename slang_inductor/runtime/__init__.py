"""Devices, memory, launches and copies."""
