"""A reverse derivative that is made of forward ones, for where Slang's own is wrong."""

from slang_inductor.codegen.writer import Writer
from slang_inductor.functions.adapters import Adapter
from slang_inductor.toolchain import workspace


class SweepingAdapter(Adapter):
    """Has the backward adapter's operands and results, and calls `forward` once for each result."""

    def __init__(self, forward: Adapter) -> None:
        super().__init__(forward.sources, forward.signature, "backward", variant="sweeps")
        self._forward = forward

    def files(self) -> dict[str, workspace.File]:
        forward, inputs = self._forward, self.inputs
        values = [name for slot in inputs if not slot.derivative for name in inputs[slot]]
        cotangents = [name for slot in inputs if slot.derivative for name in inputs[slot]]
        wanted = [(slot.numbers.carrier, n) for slot, names in self.outputs.items() for n in names]
        tangents = [f"{kind}(sweep == {at} ? 1 : 0)" for at, (kind, _) in enumerate(wanted)]
        views = [f"view{at}" for at in range(len(self.views))]

        body = Writer()
        with body.block(f"for (int sweep = 0; sweep < {len(wanted)}; sweep++)"):
            body.line(f"let slopes = {forward.name}({', '.join([*values, *tangents, *views])});")
            terms = (f"{name} * slopes.r{at}" for at, name in enumerate(cotangents))
            body.line(f"let sum = {' + '.join(terms)};")
            for at, (kind, name) in enumerate(wanted):
                body.line(f"if (sweep == {at}) results.{name} = {kind}(sum);")
        return forward.files() | self.outer_module(forward.name, body.text())
