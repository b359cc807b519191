"""What the toolchains share: the cache key and error reports."""

import abc
import functools
import tempfile
from pathlib import Path
from typing import ClassVar

from slang_inductor import stats
from slang_inductor.codegen.shader import Shader
from slang_inductor.errors import CompileError, UnsupportedError
from slang_inductor.toolchain import cache, slang, workspace

COMMON_FLAGS = ("-fp-mode", "precise", "-line-directive-mode", "none")


@functools.cache
def _sources_digest() -> str:
    """Covers the shader library, our flags, preludes and edits, and what we make of users' code."""
    here = Path(__file__).parent
    files = [*slang.SHADERS.rglob("*.slang"), *here.glob("*.py"), *here.glob("*.h")]
    files += here.parent.glob("functions/*.py")
    return cache.digest(*(path.read_bytes() for path in sorted(files)))


class Toolchain(abc.ABC):
    target: ClassVar[str]

    @property
    @abc.abstractmethod
    def identity(self) -> object:
        """Everything outside this package and the source that affects a binary."""

    @property
    def version(self) -> str:
        return f"Slang {slang.version()}"

    @abc.abstractmethod
    def _compile(self, shader: Shader) -> bytes: ...

    def key(self, *parts: object) -> str:
        """For a cache's entry that follows from these, and from how shaders are compiled."""
        return cache.digest(slang.version(), _sources_digest(), self.identity, *parts)

    def build(self, shader: Shader) -> bytes:
        key = self.key(shader)
        if binary := cache.load(key):
            return binary
        try:
            binary = self._compile(shader)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"Kernel {shader.name} cannot run on {self.target}. {error}"
            ) from None
        except CompileError as error:
            saved = Path(tempfile.mkdtemp(prefix="slang-inductor-")) / f"{shader.name}.slang"
            saved.write_text(shader.source, encoding="utf-8")
            cure = "" if workspace.prepare(shader.source) else "; attach that file to a bug report"
            raise CompileError(
                f"Kernel {shader.name} did not compile for {self.target}. Its source is saved as "
                f"{saved}{cure}.\n{error}"
            ) from None
        cache.store(key, binary)
        stats.totals.kernels_compiled += 1
        return binary
