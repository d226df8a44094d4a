"""The geometry of the page's charts.

The template draws them as SVG, so that a browser shapes their Arabic labels and they follow its colours.
matplotlib would do neither, and would add a second to every `prepare`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 52, 468, 10, 180  # of the plot, in a picture of 480 x 220
_MAX_POINTS = 400  # of one line; neighbours are averaged beyond it

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: dict[str, list[tuple[float, float]]]
    bars: list[tuple[float, float, float, str]]  # x, y, width and a tooltip


def line_chart(title: str, series: Mapping[str, Points], percent: bool = False) -> Chart | None:
    """Over steps. None where there is nothing to draw."""
    lines = {
        name: _thinned(own)
        for name, points in series.items()
        if (own := [p for p in points if math.isfinite(p[1])])
    }
    if not lines:
        return None
    xs, ys = (
        _ticks(max(point[axis] for own in lines.values() for point in own), whole=not axis) for axis in (0, 1)
    )
    placed = {name: [(_x(x, xs), _y(y, ys)) for x, y in own] for name, own in lines.items()}
    y_labels = [(_y(y, ys), f"{100 * y:g}%" if percent else f"{y:,g}") for y in ys]
    return Chart(title, "step", [(_x(x, xs), f"{x:,.0f}") for x in xs], y_labels, placed, [])


def histogram(title: str, x_label: str, values: Sequence[float]) -> Chart:
    xs = _ticks(max(values))
    counts, edges = np.histogram(values, 8 * (len(xs) - 1), (0, xs[-1]))
    ys, width = _ticks(counts.max(), whole=True), (RIGHT - LEFT) / len(counts)
    bars = [
        (_x(low, xs), _y(count, ys), round(width - 1, 1), f"{low:.3g} to {high:.3g}: {count:,}")
        for count, low, high in zip(counts.tolist(), edges.tolist(), edges[1:].tolist(), strict=False)
    ]
    return Chart(
        title, x_label, [(_x(x, xs), f"{x:g}") for x in xs], [(_y(y, ys), f"{y:,.0f}") for y in ys], {}, bars
    )


def _ticks(highest: float, whole: bool = False) -> list[float]:
    """Round numbers from 0 to at least `highest`."""
    highest = highest if highest > 0 else 1
    unit = 10.0 ** math.floor(math.log10(highest / 6))
    step = max(
        next(unit * factor for factor in (1, 2, 5, 10, 20) if highest <= 6 * unit * factor), float(whole)
    )
    return [step * number for number in range(math.ceil(highest / step - 1e-9) + 1)]


def _thinned(points: Points) -> Points:
    parts = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    return [tuple(part.mean(axis=0).tolist()) for part in parts]


def _x(value: float, ticks: list[float]) -> float:
    return round(LEFT + (RIGHT - LEFT) * value / ticks[-1], 1)


def _y(value: float, ticks: list[float]) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * value / ticks[-1], 1)
