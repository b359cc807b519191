"""A `torch.compile` backend that runs fused Slang kernels on CUDA, Vulkan and the CPU.

What `__all__` lists is public. Every submodule is private.
"""

from slang_inductor.errors import SlangError
from slang_inductor.stats import counters

__all__ = ["SlangError", "counters"]
