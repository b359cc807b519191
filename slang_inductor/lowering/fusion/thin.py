"""Makes one kernel of thin products that share their rows, the norm before them, and what follows.

Inductor fuses only loops of one shape. Here each point of the kernel computes a few outputs of each
product, chosen so that a rotation finds both of its operands among them.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, StarDep
from torch._inductor.scheduler import BaseSchedulerNode, SchedulerNode
from torch._inductor.utils import sympy_product

from slang_inductor.lowering import context
from slang_inductor.lowering.fusion import rules
from slang_inductor.lowering.fusion.order import Order, is_plain, needs
from slang_inductor.lowering.memory import writes
from slang_inductor.lowering.ops.matrices.thin import ThinProduct
from slang_inductor.lowering.tracing.thin import Misfit, Shares, trace

_MOST_SUMS = 48  # for each point, in all rows
_MOST_FOLLOWERS = 24
# Every group computes the norm again, which past so many terms takes longer than a launch.
_MOST_TERMS_WITH_A_NORM = 2**26
_MOST_NORM_INPUTS = 4
_NORMS = {"sum", "max", "min", "welford_reduce"}


def fuse(nodes: list[BaseSchedulerNode]) -> list[BaseSchedulerNode]:
    known, order = context.current().thin_products, Order(nodes)
    siblings = collections.defaultdict(list)
    for node in nodes if known else ():
        if (product := _product(node)) and product.is_deep:
            siblings[product.source, product.rows, product.depth].append(node)
    for products in siblings.values():
        if not _try(order, products) and len(products) > 1:
            alike = collections.defaultdict(list)
            for node in products:
                alike[_product(node)].append(node)
            for group in alike.values():
                if not (len(group) < len(products) and _try(order, group)) and len(group) > 1:
                    for node in group:
                        _try(order, [node])
    return order.nodes


def _product(node: BaseSchedulerNode) -> ThinProduct | None:
    names = node.get_buffer_names() if isinstance(node, SchedulerNode) else ()
    return next(filter(None, map(context.current().thin_products.get, names)), None)


def _points(node: BaseSchedulerNode) -> sympy.Expr:
    return sympy_product(node.group[1])


def _is_loops(node: Any, *kinds: type) -> bool:
    is_single = isinstance(node, SchedulerNode) and not node.is_template()
    return is_single and isinstance(node.node.data, kinds)


def _try(order: Order, products: list[SchedulerNode]) -> bool:
    shapes = [shape for node in products if (shape := _product(node))]
    if not order.can_join(products):
        return False
    norm, refused = _norm(order, products, shapes), set[BaseSchedulerNode]()
    while True:
        followers = _followers(order, [*norm, *products], refused)
        members = sorted([*norm, *products, *followers], key=order.position.__getitem__)
        span = _rotation_span(followers, {n for each in members for n in each.get_buffer_names()})
        frame = _frame(shapes, span) or _frame(shapes, None)
        if frame is None or (len(products) == 1 and not (norm or span)):
            return False  # Inductor fuses what follows one product.
        try:
            launch = trace(members, set(norm), frame)
        except Misfit as misfit:
            if misfit.node in followers:
                refused.add(misfit.node)
            elif norm:
                norm = []
            else:
                return False
            continue
        fused = order.join(members, launch)
        context.current().unrolled.add(fused)
        return True


def _frame(shapes: Sequence[ThinProduct], span: int | None) -> Shares | None:
    common = math.gcd(*(each.outputs for each in shapes))
    points = common // 2 if span else common
    sums = sum(each.rows * each.outputs for each in shapes) // max(points, 1)
    if (span and common % (2 * span)) or sums > _MOST_SUMS:
        return None
    return Shares(shapes[0].rows, points, span or 1, shapes[0].depth)


def _rotation_span(followers: Sequence[SchedulerNode], own: set[str]) -> int | None:
    """How far apart two outputs lie that one of these nodes reads together."""
    for node in followers:
        indices = collections.defaultdict(list)
        for read in node.read_writes.reads:
            if isinstance(read, MemoryDep) and read.name in own:
                indices[read.name].append(read.index)
        for several in (each for each in indices.values() if len(each) > 1):
            offsets = (abs(int(index.as_coeff_Add()[0])) for index in several)
            return min(filter(None, offsets), default=1)
    return None


def _users(node: BaseSchedulerNode) -> Iterator[Any]:
    return (user.node for out in node.get_outputs() for user in out.users if not user.is_weak)


def _followers(
    order: Order, start: list[SchedulerNode], refused: set[BaseSchedulerNode]
) -> list[SchedulerNode]:
    """The maps that have a point for each output of a product."""
    members, pending = [*start], [(node, node.group[1][0]) for node in start if _product(node)]
    while pending and len(members) < len(start) + _MOST_FOLLOWERS:
        maker, points = pending.pop(0)
        for node in _users(maker):
            is_free = node in order.position and node not in refused and node not in members
            fits = is_free and _is_loops(node, ir.Pointwise) and _points(node) == points
            if fits and _may_follow(node, members) and order.can_join([*members, node]):
                members.append(node)
                pending.append((node, points))
    return members[len(start) :]


def _may_follow(node: SchedulerNode, members: Sequence[SchedulerNode]) -> bool:
    made = {name for each in members for name in each.get_buffer_names()}
    overwrites = any(isinstance(r, StarDep) and r.name in made for r in node.read_writes.reads)
    is_call = not context.current().calls.keys().isdisjoint(node.get_buffer_names())
    is_apart = node.get_device() != members[0].get_device()
    return not (overwrites or is_call or is_apart or writes.race([*members, node]))


def _norm(
    order: Order, products: list[SchedulerNode], shapes: Sequence[ThinProduct]
) -> list[SchedulerNode]:
    """The nodes that make the products' rows, if they reduce them and serve nothing else."""
    rows, depth = shapes[0].rows, shapes[0].depth
    if sum(rows * depth * each.outputs for each in shapes) > _MOST_TERMS_WITH_A_NORM:
        return []

    def fits(node: BaseSchedulerNode) -> bool:
        if _is_loops(node, ir.Reduction):
            is_known = node.node.get_reduction_type() in _NORMS and node.group[1] == (rows, depth)
            return is_known and not rules.has_product(node)
        return _is_loops(node, ir.Pointwise) and _points(node) in (rows, rows * depth)

    found, members = list[SchedulerNode](), {*products}
    candidates = {
        n for each in products for n in needs(each) if shapes[0].source in n.get_buffer_names()
    }
    while candidates:
        node = max(candidates, key=order.position.__getitem__)
        candidates.remove(node)
        is_private = members.issuperset(_users(node)) and node not in context.current().unrolled
        is_call = not context.current().calls.keys().isdisjoint(node.get_buffer_names())
        if is_private and fits(node) and is_plain(node) and not is_call:
            found.append(node)
            members.add(node)
            candidates |= needs(node) - members
    inputs = {read.name for node in found for read in node.read_writes.reads}
    inputs -= {name for node in found for name in node.get_buffer_names()}
    is_norm = any(node.is_reduction() for node in found) and len(inputs) <= _MOST_NORM_INPUTS
    return found if is_norm and order.can_join([*found, *products]) else []
