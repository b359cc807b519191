"""The GPUs that Mesa's shims stand in for. `.ci/install-shims` makes the folder that has them."""

import os
from pathlib import Path
from typing import NamedTuple

from slang_inductor.description import DriverFault


class Gpu(NamedTuple):
    title: str
    driver: str
    """What Mesa calls the driver's manifest and its shim."""
    probed_faults: tuple[DriverFault, ...] = ()
    """What the probes would find, if they could run."""


GPUS = {
    "renoir": Gpu("Renoir", "radeon", ("unfused_fma",)),
    "navi21": Gpu("Navi21", "radeon"),
    "navi31": Gpu("Navi31", "radeon"),
    "tgl": Gpu("Tiger Lake", "intel"),
    "mtl": Gpu("Meteor Lake", "intel"),
    "dg2": Gpu("Arc", "intel"),
}


def folder() -> Path:
    return Path(os.environ.get("MESA_SHIMS") or Path(__file__).parents[2] / ".ci/env/shims")


def problem() -> str | None:
    if all((folder() / f"{gpu.driver}.json").exists() for gpu in GPUS.values()):
        return None
    return f"Mesa's shims are not in {folder()}. Run .ci/install-shims, or set MESA_SHIMS."


def environment(name: str) -> dict[str, str]:
    """The variables under which a new process sees that GPU, and no other."""
    shims, driver = folder().resolve(), GPUS[name].driver
    libraries = filter(None, [str(shims / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(libraries),
        "LD_PRELOAD": str(shims / f"{driver}-shim.so"),
        "VK_DRIVER_FILES": str(shims / f"{driver}.json"),
        "VK_ICD_FILENAMES": str(shims / f"{driver}.json"),
        "AMDGPU_GPU_ID": name,
        "INTEL_STUB_GPU_PLATFORM": name,
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
