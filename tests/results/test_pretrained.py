"""Published weights. Run with `pytest -m pretrained`."""

import copy
import runpy
import subprocess
import sys

import pytest
import torch
from support import ROOT, present

pytestmark = pytest.mark.pretrained

LIBRARY_OPS = ["mm", "convolution", "attention", "pool2d"]


def distance(actual, expected):
    return float((actual - expected).detach().norm() / expected.detach().norm())


def assert_same_gradients(target, model, loss_of, bound=1e-3):
    # In float64, since eager's own float32 rounding can flip a ReLU and move a gradient by 1%.
    exact = copy.deepcopy(model).double()
    expected = torch.autograd.grad(loss_of(exact, torch.float64), list(exact.parameters()))
    parameters = list(model.parameters())
    with target.proving(LIBRARY_OPS + target.sums_left(parameters[0].dtype)):
        loss = loss_of(target.compile(model), parameters[0].dtype)
        actual = torch.autograd.grad(loss, parameters)
    assert all(error < bound for error in map(distance, actual, expected))


@pytest.fixture
def gpt(target):
    import transformers

    name = "distilbert/distilgpt2"
    text = "The quickest way to move a tensor between two devices is"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model.to(target.device).eval(), tokens.to(target.device)


@torch.no_grad()
def test_distilgpt2_logits(target, gpt):
    model, tokens = gpt
    actual = target.run(model, tokens, fallbacks=LIBRARY_OPS)
    assert distance(actual.logits, model(tokens).logits) < 1e-5


def test_distilgpt2_generates(target, gpt):
    model, tokens = gpt
    settings = {"max_new_tokens": 12, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(tokens, **settings)
    model.forward = target.compile(model.forward, dynamic=None, fullgraph=False)
    with target.proving(LIBRARY_OPS):
        assert torch.equal(model.generate(tokens, **settings), expected)


def test_the_example_generates_on_vulkan_and_copies_its_weights_once(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate_text", "--tokens=8"])
    with present("vulkan").proving():
        example = runpy.run_path(str(ROOT / "examples/generate_text.py"))
    tokens, (first, *later) = example["tokens"], example["copied"]
    settings = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    assert torch.equal(tokens, example["model"].generate(tokens[:, :-8], **settings))
    assert first > 300e6 and max(later) <= tokens.nbytes


def test_distilgpt2_gradients(target, gpt):
    model, tokens = gpt

    def loss_of(model, _):
        logits = model(tokens, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits[0, :-1], tokens[0, 1:])

    assert_same_gradients(target, model, loss_of)


@pytest.fixture
def resnet(target):
    from resnet import resnet18

    return resnet18().to(target.device), torch.randn(4, 3, 96, 96, device=target.device)


@torch.no_grad()
def test_resnet18_logits(target, resnet):
    model, images = resnet
    assert distance(target.run(model.eval(), images, fallbacks=LIBRARY_OPS), model(images)) < 1e-5


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-3), (torch.float64, 1e-10)])
def test_resnet18_gradients(target, resnet, dtype, bound):
    model, images = resnet
    labels = torch.arange(4, device=target.device)

    def loss_of(model, dtype):
        return torch.nn.functional.cross_entropy(model(images.to(dtype)), labels)

    assert_same_gradients(target, model.to(dtype).train(), loss_of, bound)


@pytest.mark.parametrize(
    ("example", "flags", "expected"),
    [
        ("chat", ["--tokens=12", "What is the capital of France?"], "Paris"),
        ("fine_tune", ["--eager"], "Slang runs my kernels"),
    ],
)
def test_an_example_on_the_slang_device(example, flags, expected):
    present("vulkan")
    command = [sys.executable, ROOT / f"examples/{example}.py", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in done.stdout and "runs on the CPU" not in done.stderr
