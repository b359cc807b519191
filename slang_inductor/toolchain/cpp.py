"""Slang to C++, and through a C++ compiler to a shared library."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path

from slang_inductor.codegen.shader import Shader
from slang_inductor.toolchain import (
    cpp_compilers,
    refusals,
    safe_cpp,
    slang,
    tall_matrices,
    workspace,
)
from slang_inductor.toolchain.base import COMMON_FLAGS, Toolchain

_PRELUDE = Path(__file__).with_name("cpp_prelude.h")
_FIBERS = Path(__file__).with_name("fibers.h")

ENTRY_POINT = "run_groups"

# This is the callback of torch_parallel_for. `flatten` lets loops vectorise across library calls.
_ENTRY = """
extern "C" __attribute__((flatten)) void {entry}(int64_t begin, int64_t end, void* arguments) {{
    ComputeVaryingInput groups = {{{{uint32_t(begin), 0, 0}}, {{uint32_t(end), 1, 1}}}};
    {kernel}(&groups, &arguments, nullptr);
}}
"""

_ENTRY_WITH_FIBERS = """
extern "C" void {entry}(int64_t begin, int64_t end, void* arguments) {{
    fibers::run({kernel}, begin, end, arguments);
}}
"""
# Slang makes each `groupshared` a local of the kernel, and gives the context its address.
_GROUP_SHARED = re.compile(rb"^( +)(?=.* (\w+);\n *\(&kernelContext_\d+\)->\w+ = &\2;)", re.M)

_MOST_OF_A_FIBER = 512 * 2**10


def _check_stack(reports: Iterable[Path], limit: int) -> None:
    """Each line of what `-fstack-usage` writes has a function, its bytes and a remark."""
    lines = (line for report in reports for line in report.read_bytes().splitlines())
    size = max((int(line.split(b"\t")[-2]) for line in lines), default=0)
    refusals.check_local_memory(size, limit)


class CppToolchain(Toolchain):
    target = "cpu"

    def __init__(self) -> None:
        self.compiler = cpp_compilers.for_this_system()

    @property
    def identity(self) -> object:
        return "cpp", self.compiler.identity

    def _compile(self, shader: Shader) -> bytes:
        flags = ("-target", "cpp", "-DCPU", "-DSUBGROUP_SIZE=1", *COMMON_FLAGS)
        code = tall_matrices.repaired(slang.translate(shader.source, flags))
        entry, stack, prelude, more = _ENTRY, self.compiler.stack_bytes, _PRELUDE.read_bytes(), []
        if b"fibers::take_thread(" in code:
            entry, stack = _ENTRY_WITH_FIBERS, _MOST_OF_A_FIBER
            prelude += self.compiler.fibers.read_bytes() + _FIBERS.read_bytes()
            code = _GROUP_SHARED.sub(rb"\1static thread_local ", code)
        if workspace.prepare(shader.source):
            prelude, code = safe_cpp.prelude("cpp") + prelude, safe_cpp.made_safe(code)
            more.append("-fstack-usage")
        source = prelude + code + entry.format(entry=ENTRY_POINT, kernel=shader.name).encode()
        with tempfile.TemporaryDirectory() as folder:
            library = self.compiler.build(source, ENTRY_POINT, more, Path(folder))
            _check_stack(Path(folder).glob("*.su"), stack)
            return library
