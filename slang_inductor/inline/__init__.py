"""A small model as one Slang function, for other people's shaders: `si.export_function`."""
