"""Lays out the file: the function, the model's steps, what they call, and the numbers."""

import collections
import functools
import re
from collections.abc import Iterator
from typing import Any

import torch

from slang_inductor.inline import users
from slang_inductor.inline.excerpts import excerpt, words_of
from slang_inductor.inline.quantities import Elements, Fixed, Sample
from slang_inductor.inline.spelling import WIDTH, comment
from slang_inductor.inline.statements import Body
from slang_inductor.toolchain.slang import SHADERS

_OF_AN_ARRAY = """[Differentiable]
float[N] {0}<let N : int>(float[N] x)
{{
    [ForceUnroll] for (int i = 0; i < N; i++)
        x[i] = {0}(x[i]);
    return x;
}}"""
_IN_A_BUFFER = """// N floats of the buffer.
struct Weights<let N : int>
{{
    int offset;
    __subscript(int i) -> float {{ get {{ return {buffer}[offset + i]; }} }}
}}"""


@functools.cache
def _helpers() -> str:
    return (SHADERS / "inline.slang").read_text("utf-8").partition("\n\n")[2]


def _heading(title: str) -> str:
    return f"// ---- {title} ".ljust(WIDTH, "-")


class FunctionText:
    def __init__(self, name: str, title: str, argument: Sample, result: Elements) -> None:
        self._name, self._title, self.buffer = name, title, f"{name}_weights"
        # A table must not hide a function that a helper, or the user's code, calls.
        codes = {each.adapter.sources.code for each in result.of.ancestry() if each.adapter}
        called = re.findall(r"(\w+)[(<]", " ".join([_helpers(), *codes]))
        taken = {name, self.buffer, "forward", "Weights", *called}
        self._body = body = Body(argument, result, taken)
        self._argument = body.names[argument]
        self._parameters = f"float[{argument.size}] {self._argument}"
        self._type = f"float[{len(result.positions)}]"
        self.weights = {x: name for x, name in body.fixed.items() if body.is_weight(x)}
        self.count = sum(each.size for each in self.weights)

    def layout(self) -> Iterator[dict[str, Any]]:
        offset = 0
        for each, name in self.weights.items():
            source = {"tensor": each.key} if each.key else {"computed_from": sorted(each.sources)}
            yield {"name": name, "offset": offset, "shape": [*each.values.shape], **source}
            offset += each.size

    def values(self) -> bytes:
        flat = (each.values.flatten() for each in self.weights)
        return (
            torch.cat([torch.empty(0, dtype=torch.float32, device="cpu"), *flat]).numpy().tobytes()
        )

    def text(self, beside: str | None) -> str:
        """`beside` is the stem of the files with the weights, if they lie in a buffer."""
        name, body = self._name, self._body
        where = f"lie in a buffer: fill it from {beside}.bin, which {beside}.json describes"
        summary = f"{self._title}, for one sample. Its {self.count:,} weights "
        summary += f"{where if beside else 'are at the end of this file'}."
        steps = "\n".join(f"    {line}".rstrip() for line in body.lines)
        helpers = [excerpt(_helpers(), words_of(re.sub("//.*", "", steps)))]
        helpers += map(_OF_AN_ARRAY.format, body.mapped)
        tables = [
            self._constant(x, name) for x, name in body.fixed.items() if x not in self.weights
        ]
        parts = [
            "\n".join(comment(summary, lines=4)),
            f"public StructuredBuffer<float> {self.buffer};" if beside else "",
            f"[Differentiable]\npublic {self._type} {name}({self._parameters})\n"
            f"{{\n    return {name}_model.forward({self._argument});\n}}",
            f"namespace {name}_model\n{{",
            f"[Differentiable]\n{self._type} forward({self._parameters})\n{{\n{steps}\n}}",
            *tables,
            *_section("Layers and activations", *helpers),
            *_section("The model's own Slang", *self._users_code()),
            *_section("Weights, with the last dimension running fastest", *self._weights(beside)),
            "}",
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _users_code(self) -> Iterator[str]:
        adapters = collections.defaultdict(list)
        for adapter in filter(None, (each.adapter for each in self._body.quantities)):
            adapters[adapter.sources, adapter.signature.usage.constants].append(adapter)
        for key, own in adapters.items():
            yield users.code_of_module(self._body.namespaces[key], own)

    def _weights(self, beside: str | None) -> Iterator[str]:
        if not self.weights:
            return
        plain = "typealias Weights<let N : int> = float[N];"
        yield _IN_A_BUFFER.format(buffer=self.buffer) if beside else plain
        for (fixed, name), entry in zip(self.weights.items(), self.layout(), strict=True):
            origin = f"From {', '.join(sorted(fixed.sources))}" if fixed.sources else ""
            if fixed.key:
                origin = "" if fixed.key.replace(".", "_") == name else fixed.key
            size = " * ".join(str(each) for each in fixed.values.shape if each > 1) or "1"
            value = f"{{ {entry['offset']} }}" if beside else self._numbers(fixed)
            declaration = f"static const Weights<{size}> {name} = {value};"
            yield "\n".join([*comment(origin), declaration])

    def _constant(self, fixed: Fixed, name: str) -> str:
        kind = self._body.type_of(fixed.kind)
        return f"static const {kind}[{fixed.size}] {name} = {self._numbers(fixed)};"

    def _numbers(self, fixed: Fixed) -> str:
        """In columns, and each row of the tensor starts a line."""
        texts = [self._body.number(each, fixed.kind) for each in fixed.values.flatten().tolist()]
        if len(listed := ", ".join(texts)) < WIDTH // 2:
            return f"{{ {listed} }}"
        width = max(map(len, texts))
        most = (WIDTH - 3) // (width + 2)
        row = next((each for each in reversed(fixed.values.shape) if each > 1), 1)
        across = next((each for each in range(most, most // 2, -1) if row % each == 0), most)
        lines = (
            " ".join(f"{each:>{width}}," for each in texts[at : min(at + across, start + row)])
            for start in range(0, len(texts), row)
            for at in range(start, start + row, across)
        )
        return "{\n" + "".join(f"    {line}\n" for line in lines) + "}"


def _section(title: str, *parts: str) -> list[str]:
    return [_heading(title), *parts] if any(parts) else []
