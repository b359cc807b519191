"""What runs, checks, times and tabulates the cases of any suite."""
