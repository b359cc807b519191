"""Workloads whose time goes to gathers, small networks and attention with a bias."""
