"""What a forward leaves on the Vulkan device has its content for anyone who looks."""

import pytest
import torch
from support import assert_same, counting, whole
from wrapped import Doubled


class Precomputed(torch.autograd.Function):
    """Its backward has no kernel."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x.softmax(1))
        return x.sum()

    @staticmethod
    def backward(context, _gradient):
        return context.saved_tensors[0]


class Stashing(torch.autograd.Function):
    """Saves one tensor as torch advises, and one as an attribute."""

    @staticmethod
    def forward(context, x):
        # Products are too dear for the backward to compute again.
        context.save_for_backward(square := x @ x)
        context.stashed = x @ x.t()
        return (square + context.stashed).sum()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0] * gradient * context.stashed


def stashes(x):
    return Stashing.apply(x)


def leaf(graphics):
    return whole(8, 8).to(graphics.device).requires_grad_()


def test_a_backward_that_only_returns_what_was_saved(graphics):
    graphics.check(lambda x: Precomputed.apply(x), leaf(graphics))


def through_hooks(node):
    seen = []
    for saved in node._raw_saved_tensors:
        saved.register_hooks(lambda each: seen.append(each.clone()) or seen[-1], lambda each: each)
    return seen


WAYS_TO_LOOK = {
    "saved_tensors": lambda node: node.saved_tensors,
    "saved_variables": lambda node: node.saved_variables,
    "raw": lambda node: [each.data for each in node._raw_saved_tensors],
    "hooks": through_hooks,
}


@pytest.mark.filterwarnings("ignore:'saved_variables' is deprecated")
def test_every_way_to_look_sees_the_content(graphics):
    fn = graphics.compile(stashes)
    for way, look in WAYS_TO_LOOK.items():
        x = leaf(graphics)
        with graphics.proving(), counting() as counted:
            loss = fn(x)
        assert counted["bytes_from_device"] == loss.nbytes, way
        seen = [*look(loss.grad_fn), *loss.grad_fn._tensors_no_vc_check]
        assert_same(seen, [x @ x, x @ x.t()])
        assert_same(torch.autograd.grad(loss, x), (seen[0] * seen[1],))


def test_a_write_to_a_saved_tensor_reaches_the_backward(graphics):
    loss = graphics.compile(stashes)(x := leaf(graphics))
    loss.grad_fn.saved_tensors[0].data.fill_(2)
    assert_same(torch.autograd.grad(loss, x), (2 * x @ x.t(),))


def test_a_backward_that_nobody_watches_copies_no_saved_tensor(graphics):
    loss = graphics.compile(stashes)(x := leaf(graphics))
    with counting() as counted:
        # Dynamo must not trace the code that guards the node.
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert (counted["bytes_to_device"], counted["bytes_from_device"]) == (loss.nbytes, x.nbytes)
    assert_same(x.grad, (x @ x) * (x @ x.t()))


def test_inductors_nan_assertions_see_the_content(graphics):
    with counting() as counted:
        graphics.check(stashes, x := leaf(graphics), nan_asserts=True)
    assert counted["bytes_from_device"] > 3 * x.nbytes


def test_a_result_inside_a_subclass_is_not_taken_for_a_saved_tensor(graphics):
    def fn(x):
        return stashes(x), Doubled(x.detach() + 1)

    with graphics.proving():
        _, wrapped = graphics.compile(fn)(x := leaf(graphics))
    assert_same(wrapped.half_of, x.detach() + 1)


def test_inductors_own_nodes_are_left_alone(graphics):
    graphics.compile(stashes)(leaf(graphics))
    node = torch.compile(stashes, backend="aot_eager")(leaf(graphics)).grad_fn
    assert "saved_tensors" not in vars(type(node))
