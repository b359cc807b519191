"""Draws a run's speeds over Inductor's as SVG: `python -m bench.chart run.json > chart.svg`."""

import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 720, 250, 44, 34, 26


def draw(run: dict[str, Any]) -> str:
    ratios = {case: row["slang"].get("speed_vs_inductor") for case, row in run["cases"].items()}
    speeds = sorted((speed, case) for case, speed in ratios.items() if speed)
    low, high = math.log(min(speeds[0][0], 0.8)), math.log(max(speeds[-1][0], 1.25))

    def height(speed: float) -> float:
        return _TOP + (high - math.log(speed)) / (high - low) * (_HEIGHT - _TOP - _BOTTOM)

    mean = run["speeds"]["slang against inductor"]["geometric_mean"]
    title = f"Speed over Inductor, {len(speeds)} {run['settings']['suite']}, {run['device']}"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="{_LEFT}" y="18" font-size="14">{escape(title)}</text>',
        f'<text x="{_LEFT}" y="{_HEIGHT - 8}">One bar for each case, sorted, on a log scale. '
        f"The geometric mean is {mean:.2f}x.</text>",
    ]
    for tick in (each for each in (0.5, 0.8, 1, 1.25, 1.5, 2, 3) if low <= math.log(each) <= high):
        y = height(tick)
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_WIDTH}" stroke="#ccc"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{tick}x</text>')
    width = (_WIDTH - _LEFT) / len(speeds)
    for at, (speed, case) in enumerate(speeds):
        top, bottom = sorted((height(speed), height(1)))
        colour = "#0072b2" if speed >= 1 else "#d55e00"
        parts.append(
            f'<rect x="{_LEFT + at * width:.1f}" y="{top:.1f}" width="{width * 0.8:.1f}" '
            f'height="{max(bottom - top, 0.5):.1f}" fill="{colour}">'
            f"<title>{escape(case)}: {speed:.2f}x</title></rect>"
        )
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    print(draw(json.loads(Path(sys.argv[1]).read_bytes())))
