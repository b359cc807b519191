"""The package's errors. Each message names the cause and the cure."""


class SlangError(RuntimeError):
    """Base of the package's own errors."""


class OptionError(SlangError, ValueError):
    """An option or mode is unknown, or its value is not allowed."""


class ArgumentError(SlangError, TypeError, ValueError):
    """An argument does not fit an op, or a parameter of the user's Slang."""


class TargetError(SlangError):
    """A target cannot start here, or does not fit the tensors."""


class UnsupportedError(SlangError):
    """The program or the installed torch is outside what the compiler handles."""


class CompileError(SlangError):
    """Slang, NVRTC or the C++ compiler rejected a kernel."""


class OrderError(SlangError):
    """A compiled graph would read a tensor at the wrong time, so it is not run."""


class ProgramError(SlangError):
    """What was loaded as a saved program, or as a description, is not one."""


class DeviceError(SlangError):
    """A driver call failed."""


class KernelAssertionError(SlangError):
    """A check inside a kernel failed."""


class KernelIndexError(KernelAssertionError, IndexError):
    """A kernel met an index outside its tensor."""


class CpuFallbackWarning(UserWarning):
    """An op on the slang device's tensors ran on the CPU."""
