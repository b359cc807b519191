"""The cells of LSTM and GRU. ATen asks any GPU for fused ones, and has none for the CPU to lend.

They are made of other ops, above autograd. The workspace is only for a fused backward.
"""

import torch
from torch import Tensor

from slang_inductor.torch_device.dispatch import unseen_by_dynamo


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@unseen_by_dynamo
def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates.new_empty(0)


@unseen_by_dynamo
def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    reset, keep, new = _biased(from_input, input_bias).chunk(3, 1)
    old_reset, old_keep, old = _biased(from_hidden, hidden_bias).chunk(3, 1)
    candidate = (new + (reset + old_reset).sigmoid() * old).tanh()
    return candidate + (keep + old_keep).sigmoid() * (hidden - candidate), hidden.new_empty(0)


KERNELS = {
    torch.ops.aten._thnn_fused_lstm_cell.default: _lstm,
    torch.ops.aten._thnn_fused_gru_cell.default: _gru,
}
