"""Uncompiled PyTorch on the slang device."""

import statistics
import time

import torch
import torch.nn.functional as F

from bench.harness.trials import Trial
from bench.own_device import training
from bench.own_device.common import measured, opened

_CALLS = 200


def host_time(where: str, small: bool) -> Trial:
    """Microseconds of the calling thread for a call on tiny tensors, with its share of submits."""
    device = opened(where)
    x, y = (torch.rand(8, 8, device=device) for _ in range(2))
    row, index = x[0].clone(), torch.arange(4, device=device)
    images, weight = x.view(1, 4, 4, 4), y.view(4, 4, 2, 2)
    ops = {
        "add": lambda: x + y,
        "multiply in place": lambda: x.mul_(1.0),
        "gelu": lambda: F.gelu(x),
        "cast": x.half,
        "zeros": lambda: torch.zeros(8, device=device),
        "cat": lambda: torch.cat([x, y]),
        "randn": lambda: torch.randn(8, device=device),
        "sum": lambda: x.sum(1),
        "layer norm": lambda: F.layer_norm(x, [8], row, row),
        "index": lambda: x[index],
        "product": lambda: x @ y,
        "convolution": lambda: F.conv2d(images, weight),
        "attention": lambda: F.scaled_dot_product_attention(images, images, images),
    }

    def microseconds(op) -> float:
        torch.slang.synchronize()
        start = time.thread_time()
        for _ in range(_CALLS):
            op()
        return (time.thread_time() - start) / _CALLS * 1e6

    for op in ops.values():
        microseconds(op)
    yield None
    yield {
        f"µs, {name}": statistics.median(microseconds(op) for _ in range(9))
        for name, op in ops.items()
    }


def gpt2(where: str, small: bool) -> Trial:
    train = training.stepper(where, small, compiles=False)
    first = train()
    yield None
    yield measured(train, 5, where) | {"loss": f"{first:.3f} to {train():.3f}"}


def resnet50(where: str, small: bool) -> Trial:
    """32 images of 224 by 224 in float32, with SGD."""
    import timm

    device = opened(where)
    model = timm.create_model("resnet50").to(device)
    count, side = (2, 64) if small else (32, 224)
    images, labels = (
        torch.randn(count, 3, side, side, device=device),
        torch.arange(count).to(device),
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def train() -> float:
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    first = train()
    yield None
    yield measured(train, 3, where) | {"loss": f"{first:.3f} to {train():.3f}"}
