"""Which of the scheduler's nodes share a kernel."""
