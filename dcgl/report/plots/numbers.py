"""A panel for each shape of numeric result. Each takes the sweep variables that vary within it."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from dcgl.arrays import Floats
from dcgl.report.plots.marks import (
    band_label,
    curve,
    data_bars,
    extent,
    interval_label,
    mark_flagged,
    name_ticks,
    note_bounds,
    value_axis,
)
from dcgl.report.plots.points import PlotPoints
from dcgl.report.plots.style import AMBER, BLUE, BOUNDS, INK, RED, Legend, colours, text
from dcgl.report.tables import in_figures, numbers_of, show_cell, spaced

MAX_FOREST = 30
MAX_RANKS = 600
MAX_UNIT_CURVES = 150
MAX_CURVE_BINS = 400
"""A longer curve is drawn by its extremes in so many bins, each about a pixel wide."""


def forest(axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend) -> None:
    """A line for each result, with its numbers at the right. `whole` is all that shares the scale."""
    limits = extent(whole, points.caption.no_effect)
    y = np.arange(len(points), dtype=float)
    bounded = points.answer.verdict == "bounded"
    interval = points.interval.clip(*limits)
    bounds = points.bounds.clip(*limits)
    if not np.isnan(bounds).all():
        axes.barh(y, bounds[1] - bounds[0], 0.5, bounds[0], **BOUNDS, zorder=2.2 if bounded else 1)
        note_bounds(points, legend)
    if not np.isnan(interval).all():
        style: dict[str, Any] = {"color": AMBER, "linestyle": ":"} if bounded else {"color": BLUE}
        axes.hlines(y, *interval, linewidth=1.6, **style)
        legend.add(interval_label(points), Line2D([], [], linewidth=1.6, **style))
    if not np.isnan(points.band).all():
        thin: dict[str, Any] = {"color": AMBER if bounded else BLUE, "linewidth": 0.6}
        axes.hlines(y, *points.band.clip(*limits), **thin)
        legend.add(band_label(points), Line2D([], [], **thin))
    for side, arrow in enumerate("<>"):
        if (endless := np.isinf(points.interval[side]) | np.isinf(points.bounds[side])).any():
            axes.plot(np.full(endless.sum(), limits[side]), y[endless], arrow, color=INK, markersize=5, clip_on=False)
    axes.plot(points.value, y, "o", color=BLUE, markersize=5, zorder=3)
    mark_flagged(axes, np.where(np.isnan(points.value), bounds[0], points.value), y, points, legend, markersize=8)

    value_axis(axes, points, limits, upright=False)
    axes.set_ylim(len(points) - 0.4, -0.6)
    axes.set_yticks(y, [text(", ".join(show_cell(result.at[name]) for name in names), 28) for result in points.results])
    label = text(", ".join(points.axis(name).label for name in names), 14, 3)
    axes.set_ylabel(label, rotation=0, ha="right", va="center", labelpad=8)
    beside = axes.secondary_yaxis("right")
    number = numbers_of(whole.results)
    beside.set_ticks(y, [text(in_figures(result, number), 44) for result in points.results])
    for labelled, edge in ((axes, "left"), (beside, "right")):
        labelled.tick_params(axis="y", length=0, pad=6)
        labelled.spines[edge].set_visible(False)


def shares(axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend) -> None:
    """The greatest parts of an attribution, as bars from zero."""
    greatest = np.argsort(-abs(points.value), kind="stable")[:MAX_FOREST]
    shown = points.take(greatest[np.argsort(-points.value[greatest], kind="stable")])
    forest(axes, shown, whole, names, legend)
    axes.barh(np.arange(len(shown)), np.nan_to_num(shown.value), 0.62, color=BLUE, alpha=0.25, linewidth=0)
    if len(shown) < len(points):
        axes.set_ylabel(f"the {len(shown)} greatest\nof {len(points):,}")


def curves(axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend) -> None:
    """Along the first variable, a curve for each value of the second. A density stands over the data's histogram."""
    along, *others = names
    histogram = points.caption.histograms.get(along)
    limits = extent(whole)
    if histogram:
        data_bars(axes, histogram, legend)
        limits = 0.0, max(limits[1], 1.05 * max(histogram.heights))
    series = [part.sorted_by(along).outline(MAX_CURVE_BINS) for part in points.split(others)]
    shades = colours(len(series), all(points.axis(name).kind == "number" for name in others))
    for part, colour in zip(series, shades, strict=True):
        if others:
            legend.add(part.place(others), Line2D([], [], color=colour, linewidth=1.6))
    for part, colour in zip(series, shades, strict=True):
        curve(axes, np.array(part.at(along), dtype=float), part, limits, legend, colour if others else None)
    value_axis(axes, points, limits)
    _sweep_axis(axes.xaxis, points, along)


def unit_curves(axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend) -> None:
    """Along the first variable, a thin curve for each row of the second, and their mean."""
    along, row = names
    rows = [part.sorted_by(along) for part in points.split([row])]
    x = np.array(rows[0].at(along), dtype=float)
    shown = [rows[index] for index in spaced(len(rows), MAX_UNIT_CURVES)]
    lines = axes.plot(x, np.array([part.value for part in shown]).T, color=BLUE, linewidth=0.5, alpha=0.3)
    legend.add("each row" if len(shown) == len(rows) else f"{len(shown)} of the {len(rows):,} rows", lines[0])
    mean = np.ma.masked_invalid([part.value for part in rows]).mean(0)
    legend.add("mean of the rows", axes.plot(x, mean, color=INK, linewidth=2, zorder=6)[0])
    drawn = PlotPoints(points.answer, [result for part in shown for result in part.results])
    mark_flagged(axes, np.array(drawn.at(along), dtype=float), drawn.value, drawn, legend, markersize=2.5, alpha=0.6)
    value_axis(axes, points, extent(whole))
    _sweep_axis(axes.xaxis, points, along)


def ranked(axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend) -> None:
    """Any number of rows or levels, from the least value to the greatest."""
    order = np.argsort(np.where(np.isnan(points.value), points.bounds[0], points.value), kind="stable")
    limits = extent(whole)
    flagged = np.flatnonzero(points.flagged[order])
    ranks = np.union1d(spaced(len(points), MAX_RANKS), flagged[spaced(len(flagged), MAX_RANKS // 4)])
    curve(axes, ranks + 1.0, points.take(order[ranks]), limits, legend)
    finite = points.value[np.isfinite(points.value)]
    if len(finite) and not points.choices:
        legend.add("mean", axes.axhline(finite.mean(), color=INK, linewidth=0.8))
    value_axis(axes, points, limits)
    axes.set_xlabel(text(f"{points.axis(names[0]).label}, ranked by its answer", 60))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def heat_map(
    axes: Axes, points: PlotPoints, whole: PlotPoints, names: list[str], legend: Legend, layer: str = "value"
) -> None:
    """One number of each result as a colour: the first variable across, and the second up."""
    (x, columns), (y, rows) = (_places(points, name) for name in names)
    cells = np.full((len(y), len(x)), np.nan)
    cells[rows, columns] = _layer(points, layer)
    scale = np.ma.masked_invalid(whole.bounds if layer.endswith("bound") else _layer(whole, layer)).compressed()
    low, high = (scale.min(), scale.max()) if len(scale) else (0.0, 1.0)
    null = points.caption.no_effect
    if layer == "width":
        label = f"width of the {interval_label(points)}"
        shades = "Greys"
        norm = Normalize(0, 1.25 * high)
    else:
        label = points.caption.quantity if layer == "value" else f"{points.caption.quantity}: {layer}"
        shades, norm = "viridis", Normalize(low, high)
        if null is not None and low < null < high:
            shades = "PuOr_r"
            norm = CenteredNorm(null, max(high - null, null - low))
    mesh = axes.pcolormesh(x, y, cells, shading="nearest", cmap=shades, norm=norm, rasterized=True)
    bar = axes.figure.colorbar(mesh, ax=axes, location="top", label=text(label, 40, 3), aspect=28)
    bar.outline.set_visible(False)
    if points.choices:
        bar.set_ticks(range(len(points.choices)), labels=[text(choice, 14) for choice in points.choices])
    size = float(np.clip(60 / max(len(x), len(y)), 2, 5))
    style = {"marker": "X", "markersize": size * 1.3, "markeredgecolor": "white", "markeredgewidth": size / 10}
    mark_flagged(axes, x[columns], y[rows], points, legend, 100, **style, color=RED)
    _sweep_axis(axes.xaxis, points, names[0])
    _sweep_axis(axes.yaxis, points, names[1])


def _layer(points: PlotPoints, layer: str) -> Floats:
    if layer == "width":
        return points.interval[1] - points.interval[0]
    return points.value if layer == "value" else points.bounds[int(layer == "upper bound")]


def _places(points: PlotPoints, name: str) -> tuple[Floats, np.ndarray]:
    """Where a variable's values lie on their axis, and which of them each point has."""
    values = points.at(name)
    if points.axis(name).kind == "number":
        return np.unique(np.array(values, dtype=float), return_inverse=True)
    index = {value: place for place, value in enumerate(dict.fromkeys(values))}
    return np.arange(len(index), dtype=float), np.array([index[value] for value in values])


def _sweep_axis(axis: Axis, points: PlotPoints, name: str) -> None:
    axis.set_label_text(text(points.axis(name).label, 44, 2))
    values = list(dict.fromkeys(points.at(name)))
    if points.axis(name).kind != "number":
        shown = spaced(len(values), 7 if points.axis(name).kind == "row" and len(values) > 12 else 20)
        name_ticks(axis, np.array(shown), (values[index] for index in shown))
    elif all(float(value).is_integer() for value in values):
        axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
