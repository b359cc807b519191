"""Lets `aot_compile` save a function with its kernels, so that loading it compiles nothing."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable as _Torchs
from torch._dynamo.aot_compile_types import SerializableCallable

from slang_inductor import patches
from slang_inductor.lowering.memory.aliases import ArgumentView, corrected, views_of
from slang_inductor.runtime.graph import Graph
from slang_inductor.runtime.planned import nodes
from slang_inductor.toolchain import cache


def is_for_saving() -> bool:
    """Whether `aot_compile` is calling the backend."""
    settings = torch._functorch.config
    return bool(settings.bundled_autograd_cache and settings.strict_autograd_cache)


class SavableFunction(SerializableCallable):
    """What `aot_compile` gets. Torch would save only its own part of it."""

    def __init__(
        self, compiled: Callable[..., Any], graphs: Sequence[Graph], views: Sequence[ArgumentView]
    ) -> None:
        self._compiled, self._graphs, self._views = compiled, graphs, views

    def __call__(self, *args: Any) -> Any:
        return self._compiled(*args)

    @classmethod
    def serialize_compile_artifacts(cls, function: Self) -> bytes:
        keys = {key for graph in function._graphs for key in graph.cache_keys()}
        torchs = _Torchs.serialize_compile_artifacts(_Torchs(function._compiled))
        return pickle.dumps((cache.entries(keys), function._views, torchs))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> Self:
        entries, views, torchs = pickle.loads(data)
        for key, content in entries.items():
            cache.store(key, content)
        patches.install()
        with nodes.guarding_new(), patches.collecting() as graphs:
            compiled = _Torchs.deserialize_compile_artifacts(torchs).compiled_fn
        return cls(corrected(compiled, views), graphs, views)


def savable(graph: torch.fx.GraphModule, compile_it: Callable[[], Any]) -> SavableFunction:
    views = views_of(graph)
    with patches.collecting() as graphs:
        return SavableFunction(compile_it(), graphs, views)
