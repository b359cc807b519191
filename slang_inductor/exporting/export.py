"""`si.export`: traces a model, lowers it for devices that are only described, and writes it."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from slang_inductor import options as option_parsing
from slang_inductor import progress
from slang_inductor.errors import OptionError
from slang_inductor.exported import files
from slang_inductor.exporting import cases, families
from slang_inductor.exporting import folder as folders
from slang_inductor.exporting.assembly import assemble
from slang_inductor.exporting.capture import capture
from slang_inductor.lowering import driver
from slang_inductor.lowering.context import Request
from slang_inductor.lowering.inductor.settings import FOR_PLANS
from slang_inductor.options import Options
from slang_inductor.program.model import Target

_RUNNER = Path(files.__file__).with_name("runner")
_CPU = torch.device("cpu")
# A hit in the cache would lower nothing. The workspace is packed here, and runners check shapes.
_SETTINGS = dict.fromkeys(
    ("fx_graph_cache", "allow_buffer_reuse", "size_asserts", "alignment_asserts"), False
)


def export(
    model: Any,
    args: Sequence[Any],
    folder: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Writes a folder that runs the model on any Vulkan device, from C or with `load_exported`.

    `model` is a module, a function or an `ExportedProgram`. `args` and `dynamic_shapes` are as for
    `torch.export.export`. `options` may have `families`, a list of some of "portable", "nvidia",
    "amd", "intel" and "d3d12", and Inductor's options. The `target` "d3d12" makes that the default.
    """
    given = dict(options or {})
    chosen = families.chosen(given.pop("families", None), given.get("target"))
    request, folder = _request(chosen, given), Path(folder).absolute()
    has_vulkan = any(each.description.target == "vulkan" for each in chosen)
    runner = sorted(_RUNNER.glob("*.[ch]")) if has_vulkan else []
    folders.check_room(folder, [files.PLAN, *(each.name for each in runner)])
    with progress.shown("tracing Python"):
        captured = capture(model, args, dynamic_shapes)
    lowered = cases.lower_all(captured, request)
    with folders.replacing(folder) as new, progress.shown("choosing schedules"):
        plan = assemble(captured, lowered, chosen, new)
        for source in runner:
            shutil.copyfile(source, new / source.name)
        plan["files"] = [files.listing(new, path) for path in folders.paths_in(new)]
        (new / files.PLAN).write_bytes(files.sealed(plan))


def _request(chosen: Sequence[families.Family], given: Mapping[str, Any]) -> Request:
    device = families.common_ground(chosen)
    known = {"families", *driver.inductor_options()}
    _, for_inductor = option_parsing.parse(None, {"target": device.target, **given}, known)
    targets = [("target", each.description.target) for each in chosen]
    for name in given:
        if name.replace("-", "_") not in for_inductor and (name, given[name]) not in targets:
            raise OptionError(
                f"An export does not take {name}={given[name]!r}. Its options are families, and "
                "torch._inductor.list_options()."
            )
    settings = FOR_PLANS | for_inductor | _SETTINGS
    return Request(Options(device.target), settings, _CPU, {_CPU: Target(device)}, runs_here=False)
