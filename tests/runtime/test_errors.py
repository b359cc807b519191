"""Bad input gets one error that names the cause and the cure, and the process stays usable."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import absent, present, run_python

import slang_inductor as si
from slang_inductor.codegen.printing import expressions
from slang_inductor.toolchain.cpp import CppToolchain
from slang_inductor.toolchain.cuda import CudaToolchain

pytestmark = pytest.mark.quick


def call(device="cpu", **how):
    return torch.compile(lambda x: x.cos() + 1, backend="slang", **how)(
        torch.ones(3, device=device)
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"options": {"targett": "cpu"}}, "Unknown option 'targett'. Did you mean 'target'?"),
        (
            {"options": {"target": "metal"}},
            "Unknown target 'metal'. Use one of auto, cuda, vulkan, d3d12, cpu",
        ),
        ({"mode": "fastest"}, "Unknown mode 'fastest'.*reduce-overhead"),
        ({"options": {"mode": "max_autotune"}}, "Did you mean 'max-autotune'?"),
        ({"options": {"resident_weights": "yes"}}, "resident_weights is True or False"),
        ({"options": {"cpp_wrapper": True}}, "cpp_wrapper to be False. Leave the option out"),
        ({"options": {"target": "cuda"}}, r"tensors are on cpu. Move them with .to\('cuda'\)"),
    ],
)
def test_bad_options(cpu, how, message):
    with pytest.raises(si.SlangError, match=message):
        call(**how)
    cpu.check(torch.cos, torch.ones(3))


def test_a_bad_target_in_the_environment(monkeypatch):
    monkeypatch.setenv("SLANG_INDUCTOR_TARGET", "gpu")
    with pytest.raises(si.SlangError, match=r"Unknown target 'gpu'.*SLANG_INDUCTOR_TARGET"):
        call()


def test_the_cpu_target_refuses_cuda_tensors(cuda):
    with pytest.raises(si.SlangError, match="cpu target does not fit"):
        call("cuda", options={"target": "cpu"})


def test_an_old_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1"))
    with pytest.raises(si.SlangError, match=r"needs torch 2.11 or newer, and this is 2.9.1"):
        call()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has a test of its own.")
def test_no_cpp_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "/no/such/compiler")
    with pytest.raises(si.SlangError, match=r"needs a C\+\+ compiler.*set CXX"):
        CppToolchain()


def test_no_nvrtc(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(si.SlangError, match=r"needs NVRTC.*pip install"):
        CudaToolchain((9, 0), 32)


REFUSAL = """
    import pytest, torch, slang_inductor as si
    with pytest.raises(si.SlangError, match={message!r}):
        torch.compile(torch.cos, backend="slang", options={{"target": "vulkan"}})(torch.ones(3))
    assert torch.compile(torch.cos, backend="slang")(torch.zeros(3)).sum() == 3
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Wine's Vulkan keeps its first environment.")
def test_no_vulkan_driver(cpu):
    script = REFUSAL.format(message="(driver|loader) was (not )?found.*mesa-lavapipe")
    run_python("-c", script, VK_DRIVER_FILES="/no/such/driver.json")


def test_a_driver_that_cuts_loops_short_is_refused(cpu):
    present("vulkan")
    driver = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)
    if driver is None or "Mesa 22." not in run_python(
        "-m", "slang_inductor", "doctor", VK_DRIVER_FILES=str(driver)
    ):
        absent("old-lavapipe", "Debian 12's mesa-vulkan-drivers is not installed")
    script = REFUSAL.format(message="llvmpipe.*Mesa 22.*stops loops")
    run_python("-c", script, VK_DRIVER_FILES=str(driver), VK_LOADER_LAYERS_ENABLE="")


def test_a_slang_error_names_the_saved_source(target, monkeypatch):
    def fn(x):
        return x.asinh() * 41

    monkeypatch.setitem(
        expressions._FLOAT, "asinh", expressions.Spelling("noSuchFunction({0})", "math")
    )
    with pytest.raises(si.SlangError, match="undefined identifier 'noSuchFunction'") as caught:
        target.compile(fn, fx_graph_cache=False)(torch.ones(3, device=target.device))
    saved = re.search(r"saved as (.+?\.slang)", str(caught.value))[1]
    assert "noSuchFunction" in Path(saved).read_text()
    target.check(torch.cos, torch.ones(3))
