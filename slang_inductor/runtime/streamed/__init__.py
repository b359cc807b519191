"""Tensors that live on a graphics device, and launches that queue up behind the host."""
