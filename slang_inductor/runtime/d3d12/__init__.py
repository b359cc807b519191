"""Direct3D 12 behind the interface of `runtime/planned/`."""
