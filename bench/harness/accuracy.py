"""The distance of a result from its reference."""

import math

import torch
from torch import Tensor


def norm(tensor: Tensor) -> float:
    """A NaN counts as infinite, so that it fails every bound and wins every maximum."""
    value = torch.linalg.vector_norm(tensor.detach()).item()
    return math.inf if math.isnan(value) else value


def distance(actual: Tensor, reference: Tensor) -> float:
    """‖actual - reference‖, in the reference's precision."""
    if actual.shape != reference.shape:
        return math.inf
    return norm(actual.detach() - reference.detach())


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """‖actual - reference‖ / ‖reference‖. Integers must be equal."""
    if not reference.is_floating_point():
        return 0.0 if torch.equal(actual, reference) else math.inf
    return ratio(distance(actual, reference), norm(reference))


def ratio(error: float, scale: float) -> float:
    if error == 0:
        return 0.0
    return error / scale if 0 < scale < math.inf else math.inf


def dropout_error(actual: Tensor, undropped: Tensor, probability: float) -> float:
    """The relative error of the kept elements; infinite if their share is six deviations off."""
    kept = actual != 0
    # A value near zero may round to it without having been dropped.
    telling = undropped.abs() > 1e-2
    draws = int(telling.count_nonzero())
    dropped_share = 1 - int((kept & telling).count_nonzero()) / draws
    if abs(dropped_share - probability) > 6 * math.sqrt(probability * (1 - probability) / draws):
        return math.inf
    return relative_error(actual, undropped * kept / (1 - probability))
