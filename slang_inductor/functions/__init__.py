"""Users' own Slang: functions that fuse and differentiate, and kernels that they launch."""
