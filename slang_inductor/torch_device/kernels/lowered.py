"""An op's program for some range of sizes. The disk keeps it, so a new process does not trace."""

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from slang_inductor.program import saving
from slang_inductor.program.model import Program
from slang_inductor.runtime import linking
from slang_inductor.runtime.streamed import device as streamed
from slang_inductor.runtime.streamed import series
from slang_inductor.runtime.streamed.replay import Replay
from slang_inductor.toolchain import cache
from slang_inductor.torch_device.kernels.launcher import EagerLauncher

_REMEMBERED_SIZES = 256


@dataclasses.dataclass
class Lowered:
    guard: str = "True"
    """Python that says whether it serves the numbers `L["t0"]`, `L["t1"]`, and so on."""
    program: str = ""
    present: list[bool] = dataclasses.field(default_factory=list)
    """For each of the op's results, whether the program returns it. The others are None."""
    reason: str = ""
    """Why there is no program."""
    is_lasting: bool = True

    def serves(self, numbers: Sequence[int]) -> bool:
        return bool(self._guard({f"t{at}": number for at, number in enumerate(numbers)}))

    @functools.cached_property
    def _guard(self) -> Callable[[dict[str, int]], bool]:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        return eval(f"lambda L: {self.guard}", dict(SYMPY_INTERP))

    @functools.cached_property
    def function(self) -> Callable[[list[Any]], tuple[Any, ...]]:
        """Takes the numbers, and then the tensors."""
        program, device = saving.loads(self.program, Program), streamed.current()
        namespace: dict[str, Any] = {
            entry.name: EagerLauncher(entry, device, program.policy) for entry in program.kernels
        }
        namespace["slang_graph"] = SimpleNamespace(enter=lambda: None)
        gathered, found = series.gather(program, fewest_launches=2)
        for name, each in found.items():
            namespace[name] = Replay(each, namespace, device, _REMEMBERED_SIZES)
        return linking.link(gathered, namespace)


def _key(what: object) -> str:
    device = streamed.current().description
    return cache.digest("eager op", cache.package_digest(), torch.__version__, device, what)


def load(what: object) -> list[Lowered]:
    return [Lowered(**each) for each in json.loads(cache.load(_key(what)) or "[]")]


def store(what: object, known: Sequence[Lowered]) -> None:
    lasting = [dataclasses.asdict(each) for each in known if each.is_lasting]
    cache.store(_key(what), json.dumps(lasting).encode())
