"""A patch or a setting whose target has moved fails, and says so."""

import re

import pytest
from support import present, run_python

import slang_inductor as si
from slang_inductor import patching
from slang_inductor.lowering.inductor import compat

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "target", ["torch._inductor.gone:f", "torch._inductor.graph:GraphLowering.gone"]
)
def test_a_missing_target_is_named_with_its_reason(target):
    with pytest.raises(si.SlangError, match=f"has no {target}.*Because"):
        patching.locate(patching.Patch(target, print, "Because."))


def test_a_renamed_setting_is_not_dropped():
    with pytest.raises(si.SlangError, match="no option split_everything"):
        compat.known_settings({"split_everything": False}, ["split_everything"])


def test_torch_calls_every_patch():
    """A function can keep its name while its callers move on to another."""
    present("vulkan")
    script = """
        import torch
        from slang_inductor import patches

        unused = set()

        def counted(patch):
            unused.add(key := (patch.target, patch.why))
            return patch._replace(ours=lambda *a, **k: unused.discard(key) or patch.ours(*a, **k))

        for table in (patches.CORRECTIONS, patches.CONNECTIONS):
            table[:] = map(counted, table)

        def fn(x, y):
            shift = torch.zeros(9).scatter(0, torch.arange(9), x[:, 0])
            shift = shift.index_put((torch.arange(9) // 2,), x[:, 1], accumulate=True)
            return torch.nn.functional.pad(x.t() + shift + torch.arange(9) * 2, (0, 3)) @ y

        loss = torch.compile(fn, backend="slang", options={"target": "vulkan"})
        x, y = torch.ones(9, 8, requires_grad=True), torch.ones(12, 8)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss(x, y).sum().backward()
        torch.compiler.save_cache_artifacts()
        print("Unused:", *sorted(target.partition(":")[2] for target, _ in unused))
    """
    printed = run_python("-c", script, TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")
    [unused] = re.findall("Unused:(.*)", printed)
    assert {*unused.split()} <= {
        "device_codegens.cuda.scheduling",
        "has_triton",
    }  # For CUDA tensors.


def test_inductor_still_knows_cuda_once_it_knows_the_slang_device():
    script = """
        from slang_inductor.lowering.inductor import own_device
        from torch._inductor.codegen.common import get_device_op_overrides
        own_device.introduce("slang")
        assert "cuda" in get_device_op_overrides("cuda").device_guard(0)
    """
    run_python("-c", script)
