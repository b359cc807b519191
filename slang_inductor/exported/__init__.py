"""An exported folder: its format, and its two runners. Nothing here traces or compiles."""
