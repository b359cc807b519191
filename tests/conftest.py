"""One suite for every target. A target that is absent skips, unless REQUIRED_TARGETS names it."""

import collections
import dataclasses
import gc
import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import pytest
import torch
from support import CACHE_VARIABLES, TARGETS, VALIDATION_LOG, absent, present
from torch._inductor.utils import fresh_cache

from slang_inductor.runtime.devices import open_device
from slang_inductor.runtime.planned import probes, trust

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite tests/compiler/golden")
    parser.addoption(
        "--sweep", action="store_true", help="run the `dealt` and `swept` cases in full"
    )


def pytest_configure(config):
    # The workers of a parallel run inherit the folder, and so share their caches.
    if not hasattr(config, "workerinput"):
        os.environ["TEST_SCRATCH"] = tempfile.mkdtemp(prefix="slang-inductor-tests-")
        config.add_cleanup(lambda: shutil.rmtree(os.environ["TEST_SCRATCH"], ignore_errors=True))
    else:
        torch.set_num_threads(2)
    scratch = Path(os.environ["TEST_SCRATCH"])
    for variable in CACHE_VARIABLES:
        os.environ[variable] = str(scratch / variable.lower())
    os.environ.pop("SLANG_INDUCTOR_TARGET", None)
    # The loader ignores this where the layer is not installed.
    os.environ["VK_LOADER_LAYERS_ENABLE"] = "*KHRONOS_validation"
    os.environ["VK_KHRONOS_VALIDATION_VALIDATE_SYNC"] = "true"
    os.environ[VALIDATION_LOG] = str(scratch / f"validation-{os.getpid()}.log")
    # Mesa writes this cache from a thread of its own, which upsets counts of open files.
    os.environ["MESA_SHADER_CACHE_DISABLE"] = "true"
    # A thread that spins while it waits takes its core from another worker.
    os.environ["OMP_WAIT_POLICY"] = "passive"
    # Tracing makes many objects that live long, and the default walks them again and again.
    gc.set_threshold(50_000, 20, 100)
    torch.backends.cudnn.allow_tf32 = False


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--sweep"):
        dropped = _dealt_to_the_other_target(items)
        if not torch.cuda.is_available():
            dropped |= {item for item in items if item.get_closest_marker("swept")}
        config.hook.pytest_deselected(items=[*dropped])
        items[:] = [item for item in items if item not in dropped]
    # These open devices that stay for the whole process. SlangPy's own breaks cuDNN's attention
    # with large heads, and the slang device breaks CUDA's backward.
    late = {"inline": 1, "device": 2}
    items.sort(key=lambda item: late.get(item.path.parent.name, 0))


def _dealt_to_the_other_target(items):
    """The cases of a `dealt` test go to cpu and to vulkan in turn. A GPU's targets get them all."""
    dropped, counts = set(), collections.Counter()
    for item in items:
        if item.get_closest_marker("dealt"):
            target = item.callspec.params["target"]
            if target == ("cpu", "vulkan")[counts[item.function, target] % 2]:
                dropped.add(item)
            counts[item.function, target] += 1
    return dropped


def pytest_terminal_summary(terminalreporter):
    """One line for each reason, and not one for each test."""
    reasons = collections.Counter(
        each.longrepr[2] for each in terminalreporter.stats.get("skipped", ())
    )
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count} skipped: {reason.removeprefix('Skipped: ')}")


@pytest.fixture(autouse=True)
def _clean_slate():
    torch.compiler.reset()
    # Inductor keeps every module, and each full collection would walk them all again.
    gc.collect()
    gc.freeze()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def validation_messages():
    """Any message from Vulkan's validation layer fails the test, unless the test takes it."""
    log = Path(os.environ[VALIDATION_LOG])
    seen = log.stat().st_size if log.exists() else 0

    def take():
        nonlocal seen
        new = log.read_bytes()[seen:] if log.exists() else b""
        seen += len(new)
        return new.decode()

    yield take
    assert not take()


@pytest.fixture
def uncached():
    """For a test that watches or changes the passes, which a hit in Inductor's caches skips."""
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield


@pytest.fixture(params=TARGETS)
def target(request):
    return present(request.param)


@pytest.fixture(params=["vulkan", "vulkan-cuda"])
def vulkan(request):
    return present(request.param)


@pytest.fixture(params=[name for name, each in TARGETS.items() if each.copies])
def graphics(request):
    """The targets with memory of their own."""
    return present(request.param)


@pytest.fixture
def d3d12():
    if "d3d12" not in TARGETS:
        absent("d3d12", "It needs Windows, or the stand-in that .ci/direct3d sets up.")
    return present("d3d12")


@pytest.fixture(params=[name for name in TARGETS if name != "cpu"])
def gpu(request):
    """The targets that run the GPU schedules."""
    return present(request.param)


@pytest.fixture
def cpu():
    return present("cpu")


@pytest.fixture
def cuda():
    return present("cuda")


@pytest.fixture
def altered(monkeypatch):
    """Makes the vulkan target open a device that is described otherwise, or fails some probes."""
    target = present("vulkan")

    from slang_inductor.runtime.vulkan import physical

    def alter(without=(), failing=(), **changes):
        real = target.runtime.hardware
        # Probes are remembered by the driver's name.
        changes = {"features": real.features - set(without), **changes}
        adapter = dataclasses.replace(real, driver=f"{real.driver} {failing}", **changes)
        monkeypatch.setattr(physical, "listed", lambda: [adapter])

        def planted(device):
            now = device.description
            return [name for name in failing if trust.safer(now, name) != now]

        monkeypatch.setattr(probes, "ALL", (planted, *probes.ALL))
        open_device.cache_clear()
        return target

    with fresh_cache():
        yield alter
    open_device.cache_clear()


@pytest.fixture(params=["vulkan", "vulkan-cuda"])
def deferring(request, monkeypatch):
    """Vulkan as it treats CUDA tensors, for which the host does not wait.

    With CPU tensors the device only pretends so, and the cpu target stands in for CUDA.
    """
    target = present(request.param)
    if target.device == "cuda":
        return target
    device = target.runtime
    if not device.description.shares_memory:
        pytest.skip("Only a device that shares the host's memory can stand in for CUDA.")
    block = device._block
    monkeypatch.setattr(device.side, "asynchronous", True)
    monkeypatch.setattr(device, "_block", lambda size, flags, exported: block(size, flags, False))
    return target
