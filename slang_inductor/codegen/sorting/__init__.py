"""The sort algorithm: its schedules, its dispatches, and their shaders."""
