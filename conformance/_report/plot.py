"""A chart's geometry, which the page's template draws as SVG."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from conformance._io.results.result import Chart, Line

_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 250, 58, 16, 22, 38
_NARROW, _WIDE = 520, 1060
_FEW_POINTS = 40
_MOST_DECADES = 24
_HUGE = 1e300

Scale = Callable[[float], float]


@dataclass
class Curve:
    name: str
    style: str
    colour: int
    path: str = ""
    dots: str = ""
    """A path of empty strokes, whose round ends are the dots."""
    spoilt: list[float] = field(default_factory=list)
    """Where a value is NaN or infinite."""


@dataclass
class Plot:
    title: str
    x_label: str
    width: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Curve]
    mark: tuple[float, str] | None
    columns: list[tuple[float, float, str]]
    """For named places: where each starts, its width, and its figures in words."""
    height: int = _HEIGHT
    left: int = _LEFT
    top: int = _TOP
    bottom: int = _HEIGHT - _BOTTOM

    @property
    def right(self) -> int:
        return self.width - _RIGHT


def plot(chart: Chart) -> Plot:
    width = _WIDE if chart.places else _NARROW
    xs = [x for line in chart.lines for x in line.x if abs(x) < _HUGE] or [0]
    ys = [y for line in chart.lines for y in line.y if abs(y) < _HUGE]
    low, high = (
        (min(xs) - 1, max(xs) + 1) if chart.places or min(xs) == max(xs) else (min(xs), max(xs))
    )
    across = _linear(low, high, _LEFT, width - _RIGHT)
    up, y_ticks = _logarithmic(ys) if chart.log else _plain(ys)
    x_ticks = [(across(x), f"{x:,.0f}") for x in _round_numbers(low, high, 1)]
    columns = []
    if chart.places:
        # A tick where each group of names starts, as layer1 does.
        stems = [name.partition(".")[0] for name in chart.places]
        x_ticks = [(across(stems.index(x)), x) for x in dict.fromkeys(stems) if stems.count(x) > 4]
        x_ticks.append((across(len(stems) - 1), stems[-1]))
        step = (width - _LEFT - _RIGHT) / (high - low)
        columns = [
            (round(across(i) - step / 2, 1), round(step, 1), text)
            for i, text in enumerate(_described(chart))
        ]
    coloured = [line for line in chart.lines if line.style != "bound"]
    traces = [_trace(x, coloured.index(x) if x in coloured else 0, across, up) for x in chart.lines]
    mark = chart.mark and (across(chart.mark[0]), chart.mark[1])
    return Plot(chart.title, chart.x_label, width, x_ticks, y_ticks, traces, mark, columns)


def _trace(line: Line, colour: int, across: Scale, up: Scale) -> Curve:
    trace, pen = Curve(line.name, line.style, colour % 6), "M"
    for x, y in zip(line.x, line.y, strict=True):
        if not abs(y) < _HUGE:
            trace.spoilt.append(across(x))
            pen = "M"
            continue
        point = f"{across(x)} {up(y)}"
        if line.style != "dots":
            trace.path, pen = trace.path + pen + point, "L"
        if line.style == "dots" or (line.style != "bound" and len(line.x) <= _FEW_POINTS):
            trace.dots += f"M{point}h0"
    return trace


def _described(chart: Chart) -> list[str]:
    texts = list(chart.places)
    for line in (x for x in chart.lines if x.style != "bound"):
        for x, y in zip(line.x, line.y, strict=True):
            if 0 <= x < len(texts):
                texts[int(x)] += f"\n{line.name} {y:.2g}"
    return texts


def _linear(low: float, high: float, start: float, end: float) -> Scale:
    return lambda x: round(start + (end - start) * min(max((x - low) / (high - low), 0), 1), 1)


def _plain(values: list[float]) -> tuple[Scale, list[tuple[float, str]]]:
    low, high = min(values, default=0), max(values, default=1)
    margin = max(0.05 * (high - low), 1e-4 * abs(high), 1e-300)
    up = _linear(low - margin, high + margin, _HEIGHT - _BOTTOM, _TOP)
    return up, [(up(y), f"{y:.6g}") for y in _round_numbers(low - margin, high + margin, 0)]


def _logarithmic(values: list[float]) -> tuple[Scale, list[tuple[float, str]]]:
    """Zero lies on the axis, a decade below all else."""
    powers = [math.log10(y) for y in values if y > 0] or [0]
    high = math.floor(max(powers)) + 1
    low = max(math.floor(min(powers)), high - _MOST_DECADES)
    zero = any(y <= 0 for y in values)
    stride = math.ceil((high - low + zero) / 6)
    ticks = [x for x in range(low, high + 1) if x % stride == 0]
    floor = min([low, *ticks]) - zero * stride
    linear = _linear(floor, high, _HEIGHT - _BOTTOM, _TOP)
    labels = [(linear(x), f"{10.0**x:g}" if -3 < x < 4 else f"1e{x}") for x in ticks]
    return lambda y: linear(max(math.log10(y), low) if y > 0 else floor), labels + [
        (linear(floor), "0")
    ] * zero


def _round_numbers(low: float, high: float, least: float) -> list[float]:
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    step = max(least, next(power * x for x in (1, 2, 5, 10) if power * x >= rough))
    return [x * step for x in range(math.ceil(low / step), math.floor(high / step) + 1)]
