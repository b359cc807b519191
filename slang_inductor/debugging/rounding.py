"""Bounds each element's rounding error, by carrying one beside each value of the reference."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slang_inductor import ir
from slang_inductor.debugging.reference import Evaluation


def _moved(new: Tensor, old: Tensor) -> Tensor:
    """Moving an operand out of a function's domain says nothing of its error."""
    return (new - old).abs().nan_to_num(0, math.inf)


class Errors:
    """A step adds a share of its result, and a sum a share of all its terms' magnitudes.

    Its operands' errors count by how far they move the result. So a sum that cancels gets room,
    and a huge value gives none to the elements that it does not reach. Loads are exact, and so
    are integers, for both of which the error is None.
    """

    def __init__(self, reference: Evaluation, share: float) -> None:
        self._reference, self._share = reference, share
        self.of: list[Any] = []
        """By value. A state has one for each field."""
        for value, result in zip(reference.kernel.values, reference.values, strict=True):
            self.of.append(self._error(value, result, reference.values, self.of))

    def _own(self, result: Tensor) -> Tensor:
        """A device may flush what is below the smallest normal number."""
        least = torch.finfo(result.dtype).smallest_normal
        return result.abs().nan_to_num(0, 0) * self._share + least

    def _error(self, value: ir.Value, result: Any, known: Any, errors: Sequence[Any]) -> Any:
        def terms(at: int) -> Tensor:
            own = self._own(known[at])
            return self._reference.whole(own if errors[at] is None else own + errors[at])

        match value:
            case ir.Apply(dtype, op, operands) if dtype.is_float and op != "bitcast":
                return self._of_step(value, result, known, errors)
            case ir.Field(_, state, position):
                return errors[state][position]
            case ir.ColumnSum(_, operand):
                return terms(operand).sum(0, True)
            case ir.Reduce(dtypes, kind, operands) if dtypes[0].is_float:
                x = self._reference.whole(known[operands[0]])
                return self._of_reduction(kind, result, x, terms(operands[0]))
            case ir.Reduce(dtypes):
                return [None] * len(dtypes)
            case ir.Scan(_, combiner, operands):
                inputs = [self._reference.whole(known[at]) for at in operands]
                start = [terms(at) if known[at].is_floating_point() else None for at in operands]
                return self._of_scan(combiner, inputs, start)
        return None

    def _of_step(self, step: ir.Apply, result: Tensor, known: Any, errors: Sequence[Any]) -> Tensor:
        total = self._own(result)
        operands = {at: known[at] for at in step.operands}
        for at in (at for at in operands if errors[at] is not None):
            up, down = (
                _moved(self._reference.evaluate(step, operands | {at: moved}), result)
                for moved in (known[at] + errors[at], known[at] - errors[at])
            )
            total = total + up.maximum(down)
        return total

    def _of_reduction(
        self, kind: str, fields: Sequence[Tensor], x: Tensor, errors: Tensor
    ) -> list[Tensor | None]:
        if kind == "sum":
            return [errors.sum(1, True)]
        if kind == "prod":
            return [_moved((x.abs() + errors).prod(1, True), fields[0].abs())]
        if kind == "welford":
            squares = 2 * (x - fields[0]).abs() * errors + errors.square()
            return [errors.mean(1, True), squares.sum(1, True), None]
        extreme = (x + errors).amax(1, True) if "max" in kind else (x - errors).amin(1, True)
        return [_moved(extreme, fields[0]), None]

    def _of_scan(self, combiner: ir.Combiner, state: list[Any], errors: list[Any]) -> list[Any]:
        """In the reference's own rounds."""
        for distance in (1 << n for n in range((state[0].size(1) - 1).bit_length())):
            known, carried = _paired(state, distance), _paired(errors, distance)
            for value in combiner.values[len(known) :]:
                known.append(self._reference.evaluate(value, known))
                carried.append(self._error(value, known[-1], known, carried))
            state, errors = (
                [
                    None if x is None else torch.cat([x[:, :distance], new[at]], 1)
                    for x, at in zip(old, combiner.results, strict=True)
                ]
                for old, new in ((state, known), (errors, carried))
            )
        return errors


def _paired(fields: list[Any], distance: int) -> list[Any]:
    """A combiner's arguments: each field of the earlier elements, and then of the later."""
    sides = slice(-distance), slice(distance, None)
    return [None if x is None else x[:, side] for side in sides for x in fields]
