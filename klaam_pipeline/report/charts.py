"""The geometry of the page's charts.

The template draws them as SVG, so that a browser shapes their Arabic labels and they follow its colours.
matplotlib would do neither, and would add a second to every `prepare`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 52, 468, 10, 180  # the plot's edges, in a picture of 480 x 220
_MAX_POINTS = 400  # of one line; neighbours are averaged beyond it
_MAX_TICK_INTERVALS = 6
_BARS_PER_TICK = 8

Points = Sequence[tuple[float, float]]  # x and y
Tick = tuple[float, str]  # a position and its label


@dataclass(frozen=True, kw_only=True)
class Bar:
    """A histogram's bar, by its top left corner."""

    x: float
    y: float
    width: float
    tooltip: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    """A line chart or a histogram, in the picture's coordinates."""

    title: str
    x_label: str
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    lines: dict[str, Points] = field(default_factory=dict)
    bars: list[Bar] = field(default_factory=list)


def line_chart(
    title: str, series: Mapping[str, Points], percent: bool = False, *, thresholds_from: float | None = None
) -> Chart | None:
    """Return a chart over training steps, or over thresholds up to 1. It is None if no value is finite."""
    curves = {}
    for name, points in series.items():
        finite_points = [(step, value) for step, value in points if math.isfinite(value)]
        if finite_points:
            curves[name] = _downsample(finite_points)
    if not curves:
        return None
    last_step, highest_value = np.concatenate(list(curves.values())).max(axis=0).tolist()
    x_axis = _tick_values(last_step, integers=True)
    if thresholds_from is not None:
        x_axis = [round(1 - distance, 6) for distance in reversed(_tick_values(1 - thresholds_from))]
    y_axis = _tick_values(highest_value)
    lines: dict[str, Points] = {}
    for name, points in curves.items():
        lines[name] = [(_x_position(step, x_axis), _y_position(value, y_axis)) for step, value in points]
    return Chart(
        title=title,
        x_label="step" if thresholds_from is None else "lowest confidence kept",
        x_ticks=[(_x_position(step, x_axis), f"{step:,.10g}") for step in x_axis],
        y_ticks=[
            (_y_position(value, y_axis), f"{100 * value:g}%" if percent else f"{value:,g}")
            for value in y_axis
        ],
        lines=lines,
    )


def histogram(title: str, x_label: str, values: Sequence[float]) -> Chart:
    """Return a histogram of values that are 0 or more."""
    x_axis = _tick_values(max(values))
    counts, edges = np.histogram(values, bins=_BARS_PER_TICK * (len(x_axis) - 1), range=(0, x_axis[-1]))
    y_axis = _tick_values(counts.max(), integers=True)
    bin_width = (RIGHT - LEFT) / len(counts)
    bars = [
        Bar(
            x=_x_position(low, x_axis),
            y=_y_position(count, y_axis),
            width=round(bin_width - 1, 1),
            tooltip=f"{low:.3g} to {high:.3g}: {count:,}",
        )
        for count, low, high in zip(counts.tolist(), edges[:-1].tolist(), edges[1:].tolist(), strict=True)
    ]
    return Chart(
        title=title,
        x_label=x_label,
        x_ticks=[(_x_position(value, x_axis), f"{value:g}") for value in x_axis],
        y_ticks=[(_y_position(count, y_axis), f"{count:,.0f}") for count in y_axis],
        bars=bars,
    )


def _tick_values(highest: float, integers: bool = False) -> list[float]:
    """Return evenly spaced round numbers from 0 to at least `highest`."""
    if highest <= 0:
        highest = 1
    unit = 10.0 ** math.floor(math.log10(highest / _MAX_TICK_INTERVALS))
    factor = next(factor for factor in (1, 2, 5, 10, 20) if highest <= _MAX_TICK_INTERVALS * unit * factor)
    spacing = unit * factor
    if integers:
        spacing = max(spacing, 1.0)
    intervals = math.ceil(highest / spacing - 1e-9)
    return [spacing * number for number in range(intervals + 1)]


def _downsample(points: Points) -> Points:
    neighbourhoods = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
    return [tuple(neighbours.mean(axis=0).tolist()) for neighbours in neighbourhoods]


def _x_position(value: float, axis: list[float]) -> float:
    return round(LEFT + (RIGHT - LEFT) * (value - axis[0]) / (axis[-1] - axis[0]), 1)


def _y_position(value: float, axis: list[float]) -> float:
    return round(BOTTOM - (BOTTOM - TOP) * value / axis[-1], 1)
