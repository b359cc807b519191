"""Schedules to try, their trial on real tensors, and the record of choices."""
