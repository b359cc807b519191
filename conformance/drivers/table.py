"""The table of results, and what it must show."""

from collections.abc import Iterator, Mapping

from conformance.drivers.gpus import GPUS
from conformance.drivers.log import Built, Results

_MOST_SECONDS = 5
_MOST_SPILLING = 0.05
_HEADINGS = (
    "GPU",
    "Shaders",
    "Crashes",
    "Slowest",
    "No spills",
    "Products and attention",
    "…on matrix units",
    "…that spill",
    "Gave way",
)


def _distinct(results: Results) -> list[Built]:
    """Of like shaders the slowest, which is the one that was really built."""
    shaders = (each for built in results.values() for each in built or ())
    return [*{each.digest: each for each in sorted(shaders, key=lambda x: x.seconds)}.values()]


def _row(gpu: str, results: Results) -> tuple[object, ...]:
    shaders = _distinct(results)
    tiled = [each for each in shaders if each.tiled]
    return (
        GPUS[gpu].title,
        f"{len(shaders):,}",
        sum(built is None for built in results.values()),
        f"{max((each.seconds for each in shaders), default=0):.1f} s",
        f"{sum(not each.spills for each in shaders) / max(len(shaders), 1):.1%}",
        len(tiled),
        sum("cooperative" in each.schedule for each in tiled),
        sum(bool(each.spills) for each in tiled),
        sum(each.gave_way for each in shaders),
    )


def render(by_gpu: Mapping[str, Results]) -> str:
    rows = _HEADINGS, *(_row(*each) for each in by_gpu.items())
    first, *others = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([first, "|---" * len(_HEADINGS) + "|", *others])


def faults(results: Results) -> Iterator[str]:
    yield from (f"{case} crashed or raised" for case, built in results.items() if built is None)
    shaders = _distinct(results)
    for each in shaders:
        if each.seconds > _MOST_SECONDS:
            yield f"{each.name} took {each.seconds:.1f} s with {each.schedule}"
        if each.tiled and each.spills:
            yield f"{each.name} spills {each.spills} values with {each.schedule}"
    if (spilling := sum(bool(each.spills) for each in shaders)) > _MOST_SPILLING * len(shaders):
        yield f"{spilling} of {len(shaders)} shaders spill"
