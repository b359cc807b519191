"""Slang to C++, and through the system's compiler to a shared library."""

import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import CompileError, TargetError
from slang_inductor.toolchain import refusals, safe_cpp, slang, tall_matrices, workspace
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

_FLAGS = (
    *("-O3", "-march=native", "-std=c++17", "-w", "-fPIC", "-x", "c++"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)


# Of a thread's usual 8 MB.
_MOST_STACK_BYTES = 7 * 2**20
_MOST_OF_A_FIBER = 512 * 2**10


def _check_stack(reports: Iterable[Path], limit: int) -> None:
    """Each line of what `-fstack-usage` writes has a function, its bytes and a remark."""
    lines = (line for report in reports for line in report.read_text().splitlines())
    size = max((int(line.split("\t")[-2]) for line in lines), default=0)
    refusals.check_local_memory(size, limit)


def _workarounds(macros: str) -> tuple[str, ...]:
    """GCC before 11.4, and 12 before 12.3, adds up integers wrongly once it has unrolled the loop
    over lanes (its bug 107212). Any GCC may jam two such loops into one that it cannot vectorise.
    """
    version = tuple(
        int(number)
        for macro in ("__GNUC__", "__GNUC_MINOR__")
        for number in re.findall(rf"#define {macro} (\d+)", macros)
    )
    if "__clang__" in macros:
        return ()
    affected = version < (11, 4) or (12, 0) <= version < (12, 3)
    return "-fno-loop-unroll-and-jam", *(["-fdisable-tree-cunrolli"] if affected else [])


class CppToolchain(Toolchain):
    target = "cpu"

    def __init__(self) -> None:
        self.command = shlex.split(os.environ.get("CXX") or "c++")
        try:
            # The predefined macros spell out the compiler's version and what `native` means.
            self._macros = self._run("-dM", "-E", source="")
        except (OSError, CompileError) as error:
            raise TargetError(
                f"The cpu target needs a C++ compiler, and {shlex.join(self.command)} does not "
                f"run. Install g++ or clang++, or set CXX to one. The system said: {error}"
            ) from error
        self.command += _workarounds(self._macros)

    @property
    def identity(self) -> object:
        return "cpp", self.command, sorted(self._macros.splitlines())

    def _run(self, *arguments: str, source: str) -> str:
        command = [*self.command, *_FLAGS, "-", *arguments]
        done = subprocess.run(
            command, input=source, capture_output=True, encoding="utf-8", errors="replace"
        )
        if done.returncode:
            raise CompileError(done.stderr or f"exit status {done.returncode}")
        return done.stdout

    def _compile(self, shader: Shader) -> bytes:
        flags = ("-target", "cpp", "-DCPU", "-DSUBGROUP_SIZE=1", *COMMON_FLAGS)
        code = tall_matrices.repaired(slang.translate(shader.source, flags))
        entry, stack, prelude, more = _ENTRY, _MOST_STACK_BYTES, _PRELUDE.read_bytes(), []
        if b"fibers::take_thread(" in code:
            entry, stack, prelude = (
                _ENTRY_WITH_FIBERS,
                _MOST_OF_A_FIBER,
                prelude + _FIBERS.read_bytes(),
            )
            code = _GROUP_SHARED.sub(rb"\1static thread_local ", code)
        if workspace.prepare(shader.source):
            prelude, code = safe_cpp.prelude("cpp") + prelude, safe_cpp.made_safe(code)
            more.append("-fstack-usage")
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernel.so"
            source = (prelude + code).decode() + entry.format(entry=ENTRY_POINT, kernel=shader.name)
            self._run(*more, "-shared", "-o", str(library), source=source)
            _check_stack(Path(folder).glob("*.su"), stack)
            return library.read_bytes()
