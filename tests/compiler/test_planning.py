"""The planner, against a simple model of two memories. No device is needed."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from slang_inductor.planning.barriers import place_barriers
from slang_inductor.planning.copies import Op, plan_copies
from slang_inductor.planning.heap import pack
from slang_inductor.planning.intervals import Intervals
from slang_inductor.planning.order import group_by_side

NAMES = "abcdefg"
some_names = st.lists(st.sampled_from(NAMES), max_size=3, unique=True).map(tuple)
spans = st.builds(
    lambda start, size: range(start, start + size), st.integers(0, 30), st.integers(0, 9)
)


@st.composite
def graphs(draw):
    """Ops that read only what has content, with the graph's inputs, outputs and shared buffers."""
    inputs = draw(some_names)
    defined, ops = set(inputs), []
    for _ in range(draw(st.integers(1, 14))):
        reads = tuple(name for name in draw(some_names) if name in defined)
        writes = draw(some_names)
        covers = tuple(name for name in writes if draw(st.booleans()))
        ops.append(Op(draw(st.booleans()), reads, writes, covers))
        defined.update(writes)
    outputs = {*inputs, *(name for name in draw(some_names) if name in defined)}
    return ops, inputs, outputs, set(draw(some_names)) - outputs


def history(before, op, at, name):
    """A buffer's content, as the writes that can still be seen in it."""
    return (at,) if name in op.covers else (*before, at)


def simulate(ops, inputs, outputs, shared, plan, heap):
    """Returns whether every read, and every output, sees the last writes."""
    places = dict(zip(plan.lifetimes, heap.places, strict=True))
    truth = dict.fromkeys(inputs, ("given",))
    host, device = dict(truth), {}

    def load(name, on_device):
        owner, content = (
            device.get(places[name], (None, ())) if on_device else (name, host.get(name, ()))
        )
        return content if owner == name else ()

    def store(name, on_device, content):
        if on_device:
            device[places[name]] = name, content
        else:
            host[name] = content

    for at, op in enumerate(ops):
        region = next((each for each in plan.regions if at in each.ops), None)
        for name in region.copy_in if region and at == region.ops[0] else ():
            store(name, True, load(name, False))
        needed = {*op.reads, *(name for name in op.writes if name not in op.covers)}
        if any(
            load(name, op.on_device or name in shared) != truth.get(name, ()) for name in needed
        ):
            return False
        for name in op.writes:
            side = op.on_device or name in shared
            truth[name] = history(truth.get(name, ()), op, at, name)
            store(name, side, history(load(name, side), op, at, name))
        for name in region.copy_out if region and at == region.ops[-1] else ():
            store(name, False, load(name, True))
    return all(host.get(name) == truth[name] for name in outputs)


@settings(max_examples=400)
@given(graphs())
def test_every_read_sees_the_last_write_and_every_copy_is_needed(graph):
    ops, inputs, outputs, shared = graph
    plan = plan_copies(*graph)
    # With equal sizes, two buffers overlap exactly if they have the same place.
    heap = pack([1] * len(plan.lifetimes), list(plan.lifetimes.values()), limit=3)
    assert simulate(ops, inputs, outputs, shared, plan, heap)
    for at, region in enumerate(plan.regions):
        assert set(region.copy_out) <= {name for op in region.ops for name in ops[op].writes}
        for field in ("copy_in", "copy_out"):
            for name in getattr(region, field):
                fewer = type(region)(
                    **{**vars(region), field: set(getattr(region, field)) - {name}}
                )
                regions = (*plan.regions[:at], fewer, *plan.regions[at + 1 :])
                assert not simulate(
                    ops, inputs, outputs, shared, type(plan)(regions, plan.lifetimes), heap
                )


def test_an_intermediate_outlives_a_host_op_on_the_device():
    ops = [
        Op(True, ("x",), ("a", "b")),
        Op(False, ("a",), ("c",)),
        Op(True, ("b", "c", "x"), ("y",)),
    ]
    first, second = plan_copies(ops, ["x"], ["x", "y"]).regions
    assert (first.copy_in, first.copy_out, second.copy_in, second.copy_out) == (
        ("x",),
        ("a",),
        ("c",),
        ("y",),
    )


@given(
    st.lists(st.tuples(st.integers(1, 40), spans.filter(len)), max_size=25), st.integers(30, 200)
)
def test_live_buffers_never_overlap(buffers, limit):
    sizes, lifetimes = [size for size, _ in buffers], [lifetime for _, lifetime in buffers]
    heap = pack(sizes, lifetimes, limit)
    cells = [
        {(time, chunk, byte) for time in lifetime for byte in range(offset, offset + size)}
        for size, lifetime, (chunk, offset) in zip(sizes, lifetimes, heap.places, strict=True)
    ]
    assert all(a.isdisjoint(b) for a, b in itertools.combinations(cells, 2))
    assert all(byte < heap.chunks[chunk] for each in cells for _, chunk, byte in each)
    assert all(size <= limit or size in sizes for size in heap.chunks)
    assert heap.peak == max(
        sum(size for size, life in buffers if time in life) for time in range(40)
    )


def test_a_chain_needs_two_buffers():
    assert pack([8] * 10, [range(at, at + 2) for at in range(10)], limit=100).chunks == (16,)


@given(st.lists(st.tuples(st.booleans(), spans)), spans)
def test_intervals_are_sets(changes, probe):
    intervals, model = Intervals(), set()
    for adds, part in changes:
        (intervals.add if adds else intervals.remove)(part)
        model = model | set(part) if adds else model - set(part)
    assert [byte for part in intervals for byte in part] == sorted(model)
    assert all(a.stop < b.start and a and b for a, b in itertools.pairwise(intervals))
    assert intervals.overlaps(probe) == bool(model.intersection(probe))


@given(st.lists(st.tuples(st.lists(spans, max_size=2), st.lists(spans, max_size=2)), max_size=10))
def test_a_barrier_stands_exactly_where_dispatches_conflict(dispatches):
    read, written = set(), set()
    for parts, barrier in zip(dispatches, place_barriers(dispatches), strict=True):
        reads, writes = (set().union(*each) for each in parts)
        assert barrier == bool(reads & written or writes & (read | written))
        read, written = (reads, writes) if barrier else (read | reads, written | writes)


@given(
    st.lists(
        st.tuples(st.sampled_from([True, False, None]), st.sets(st.integers(0, 5))), max_size=6
    )
)
def test_no_order_has_fewer_regions(ops):
    sides = [side for side, _ in ops]
    needs = [{each for each in wanted if each < at} for at, (_, wanted) in enumerate(ops)]

    def is_valid(order):
        return all(needs[op] <= set(order[:at]) for at, op in enumerate(order))

    def regions(order):
        return sum(
            side
            for side, _ in itertools.groupby(sides[op] for op in order if sides[op] is not None)
        )

    order = group_by_side(sides, needs)
    assert sorted(order) == list(range(len(ops))) and is_valid(order)
    assert regions(order) == min(map(regions, filter(is_valid, itertools.permutations(order))))
