"""Line charts as coordinates for the report's SVG. The browser renders the text, so any writing system works."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 460, 200
_MOST_POINTS = 120

Points = tuple[Sequence[float], Sequence[float]]


class Line(NamedTuple):
    name: str
    points: list[tuple[float, float]]


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: dict[str, Points]) -> Chart:
    """Lay out a line chart whose axes start at 0.

    A long series is averaged over consecutive windows, and a spike, such as the first losses, is clipped at the top.
    """
    smooth = {name: (_averaged(x), _averaged(y)) for name, (x, y) in series.items() if len(x)}
    x_ticks = _ticks(max((max(x) for x, _ in series.values() if len(x)), default=1))
    y_ticks = _ticks(max((float(np.quantile(y, 0.97 if len(y) > 40 else 1)) for _, y in smooth.values()), default=1))

    def place(x: float, y: float) -> tuple[float, float]:
        return round(x / x_ticks[-1] * WIDTH, 1), round(HEIGHT - min(y / y_ticks[-1], 1) * HEIGHT, 1)

    return Chart(
        title,
        [Line(name, list(map(place, x, y))) for name, (x, y) in smooth.items()],
        [(place(tick, 0)[0], _label(tick)) for tick in x_ticks],
        [(place(0, tick)[1], _label(tick)) for tick in y_ticks],
    )


def _label(tick: float) -> str:
    return f"{tick:,.9f}".rstrip("0").removesuffix(".")


def _averaged(values: Sequence[float]) -> list[float]:
    run = -(-len(values) // _MOST_POINTS)
    return [float(np.mean(values[start : start + run])) for start in range(0, len(values), run)]


def _ticks(top: float) -> list[float]:
    """Round numbers from 0 to at least `top`."""
    top = top if top > 0 else 1
    unit = 10.0 ** math.floor(math.log10(top / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 6 >= top)
    return [step * index for index in range(math.ceil(top / step - 1e-9) + 1)]
