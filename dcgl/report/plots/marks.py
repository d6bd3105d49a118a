"""The marks that plots share. An interval is a plain line or band; bounds are hatched, and have no centre."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dcgl.arrays import Floats
from dcgl.model.terms import Level
from dcgl.planner.caption import Histogram
from dcgl.report.plots.points import PlotPoints
from dcgl.report.plots.style import AMBER, BLUE, BOUNDS, FLAGGED, GREY, Legend, text

_MARGIN = 0.06
_DATA: dict[str, Any] = {"color": "#d5d8dd", "linewidth": 0, "zorder": 0.6}


def extent(points: PlotPoints, also: float | None = None) -> tuple[float, float]:
    """The range of the value axis. An end that is infinite is drawn up to its edge, far from all else."""
    numbers = np.append(points.numbers, [] if also is None else also)
    low, high = (numbers.min(), numbers.max()) if len(numbers) else (0.0, 0.0)
    span = high - low if high - low > 1e-9 * abs(high) else abs(high) or 1.0
    ends = np.hstack([points.interval, points.bounds])
    below, above = (0.4 if np.isinf(side).any() else _MARGIN for side in ends)
    return low - span * below, high + span * above


def interval_label(points: PlotPoints) -> str:
    around = " around the bounds" if points.answer.verdict == "bounded" else ""
    return f"{points.answer.level * 100:g}% interval{around}"


def band_label(points: PlotPoints) -> str:
    return f"{points.answer.level * 100:g}% band, for all points at once"


def note_bounds(points: PlotPoints, legend: Legend) -> None:
    alone = points.answer.verdict == "bounded"
    legend.add("bounds: it may be anywhere in here" if alone else "bounds without the assumptions", Patch(**BOUNDS))


def flags_label(points: PlotPoints) -> str:
    results = points.answer.results
    share = f" ({sum(bool(result.flags) for result in results):,} of {len(results):,})" if len(results) > 1 else ""
    return ", ".join(points.answer.flags) + share


def mark_flagged(
    axes: Axes, x: Floats, y: Floats, points: PlotPoints, legend: Legend, across: int = 40, **style: Any
) -> None:
    """Marks the flagged points. Where marks would overlap only one is drawn, so each axis has at most `across`."""
    if points.flagged.any():
        places = np.column_stack([x, y])
        known = np.nan_to_num(places)
        cells = (known - known.min(0)) // (np.ptp(known, axis=0) / across + 1e-300)
        first = np.unique(cells[points.flagged], axis=0, return_index=True)[1]
        (marks,) = axes.plot(*places[points.flagged][first].T, **FLAGGED | style)
        legend.add(flags_label(points), marks)


def curve(
    axes: Axes, x: Floats, points: PlotPoints, limits: tuple[float, float], legend: Legend, colour: Any = None
) -> None:
    """The values as a line, with their interval, band and bounds. `colour` sets one series apart from others."""
    interval = points.interval.clip(*limits)
    bounds = points.bounds.clip(*limits)
    dense = len(points) > 2000
    if not np.isnan(bounds).all():
        outline = {"edgecolor": colour, "facecolor": "none"} if colour else {}
        axes.fill_between(x, *bounds, **BOUNDS | outline, rasterized=dense, zorder=1)
        note_bounds(points, legend)
    if not np.isnan(interval).all():
        if points.answer.verdict == "bounded":
            lines = axes.plot(x, interval.T, color=colour or AMBER, linewidth=0.8, linestyle=":")
            legend.add(interval_label(points), lines[0])
        else:
            axes.fill_between(x, *interval, color=colour or BLUE, alpha=0.2, linewidth=0, rasterized=dense)
            legend.add(interval_label(points), Patch(color=GREY if colour else BLUE, alpha=0.25, linewidth=0))
    if not np.isnan(points.band).all():
        thin: dict[str, Any] = {"linewidth": 0.6, "linestyle": (0, (4, 2))}
        axes.plot(x, points.band.clip(*limits).T, color=colour or BLUE, rasterized=dense, **thin)
        legend.add(band_label(points), Line2D([], [], color=GREY if colour else BLUE, **thin))
    marker, style = "o" if len(points) <= 12 or points.choices else "", "" if points.choices else "-"
    axes.plot(x, points.value, color=colour or BLUE, linewidth=1.6, linestyle=style, marker=marker, markersize=3.5)
    mark_flagged(axes, x, np.where(np.isnan(points.value), bounds[0], points.value), points, legend)


def value_axis(axes: Axes, points: PlotPoints, limits: tuple[float, float], upright: bool = True) -> None:
    """Sets up the axis that the values are read on, with a line at no effect."""
    axis = axes.yaxis if upright else axes.xaxis
    null = points.caption.no_effect
    (axes.set_ylim if upright else axes.set_xlim)(*limits)
    axis.set_label_text(text(points.caption.quantity, 42 if upright else 70, 3))
    axis.grid(True)
    if points.choices:
        axis.set_ticks(range(len(points.choices)), [text(choice, 20) for choice in points.choices])
        (axes.set_ylim if upright else axes.set_xlim)(-0.5, len(points.choices) - 0.5)
    elif null is not None and limits[0] < null < limits[1]:
        (axes.axhline if upright else axes.axvline)(null, color=GREY, linewidth=0.8, linestyle="--", zorder=1.5)


def edges_of(histogram: Histogram) -> Floats:
    return float(histogram.at[0]) + (np.arange(len(histogram.at) + 1) - 0.5) * (histogram.width or 1.0)


def data_bars(axes: Axes, histogram: Histogram, legend: Legend, at: Floats | None = None) -> None:
    """The data's own distribution, behind all else. `at` are the places of levels that are not numbers."""
    if histogram.width:
        axes.stairs(histogram.heights, edges_of(histogram), fill=True, **_DATA)
    else:
        x = np.array(histogram.at, dtype=float) if at is None else at
        axes.bar(x, histogram.heights, 0.9 * min(np.diff(np.sort(x)), default=1.0), **_DATA)
    legend.add("all the data", Patch(**_DATA))


def name_ticks(axis: Axis, places: Floats, levels: Iterable[Level]) -> None:
    """Names that would run into one another are slanted."""
    labels = [text(level, 16) for level in levels]
    axis.set_ticks(places, labels)
    if isinstance(axis, XAxis) and len(labels) * max(map(len, labels), default=0) > 32:
        for label in axis.get_ticklabels():
            label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
