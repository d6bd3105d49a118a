"""The distribution of one column of a sample, over that of the data."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice
from math import ceil, isfinite
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from dcgl.arrays import Floats
from dcgl.model.terms import Level
from dcgl.planner.caption import MAX_BINS, TAIL, Histogram
from dcgl.report.plots.marks import data_bars, edges_of, flags_label, name_ticks
from dcgl.report.plots.points import PlotPoints
from dcgl.report.plots.style import FLAGGED, GREY, Legend, colours, text

MAX_SERIES = 12
MAX_BARS = 20


def draws(axes: Axes, points: PlotPoints, label: str, legend: Legend) -> None:
    """A series for each point of the sweep. Many points are pooled."""
    names = list(points.sizes)
    parts = points.split(names) if len(points) <= MAX_SERIES else [points]
    series = [[draw for result in part.results for draw in _finite((result.samples or {})[label])] for part in parts]
    shades = colours(len(parts), all(points.axis(name).kind == "number" for name in names))
    whole = f"draws, pooled over {len(points):,} points" if names else "draws"
    titles = [part.place(names) + (" ×" if part.flagged.any() else "") for part in parts] if len(parts) > 1 else [whole]

    histogram = points.caption.histograms.get(label)
    counts = _tally(series)
    binned = histogram if histogram and histogram.width else None
    if counts is not None or len(series) <= 2:
        for title, colour in zip(titles, shades, strict=True):
            legend.add(title, Patch(color=colour, alpha=0.7, linewidth=0))
    if counts is not None:
        _bars(axes, series, shades, counts, None if binned else histogram, legend)
    elif len(series) <= 2:
        _overlaid(axes, *_binned(series), shades, binned, legend)
    else:
        _stacked(axes, *_binned(series), shades, binned, titles)
    if points.flagged.any():
        legend.add(flags_label(points), Line2D([], [], **FLAGGED))
    axes.set_xlabel(text(label, 44, 2))
    axes.yaxis.grid(True)


def _finite(column: list[Level]) -> list[Level]:
    return [draw for draw in column if isinstance(draw, str) or isfinite(draw)]


def _tally(series: list[list[Level]]) -> Counter[Level] | None:
    """How often each value is drawn. None, as soon as that is plain, if they are numbers and too many for bars."""
    counts, pooled = Counter[Level](), chain.from_iterable(series)
    while batch := list(islice(pooled, 10_000)):
        counts.update(batch)
        if len(counts) > MAX_BARS and not isinstance(batch[0], str):
            return None
    return counts


def _bars(
    axes: Axes,
    series: list[list[Level]],
    shades: Sequence[Any],
    counts: Counter[Level],
    histogram: Histogram | None,
    legend: Legend,
) -> None:
    seen = dict(zip(histogram.at, histogram.heights, strict=True)) if histogram else {}
    levels = [*dict.fromkeys([*(level for level, _ in counts.most_common()), *seen])][:MAX_BARS]
    levels = [level for level in seen if level in levels] if seen.keys() >= set(levels) else sorted(levels)
    x = np.arange(len(levels), dtype=float)
    width = 0.64 / len(series)
    if seen:
        data_bars(axes, Histogram(tuple(levels), tuple(seen.get(level, 0.0) for level in levels)), legend, x)
    for index, (column, colour) in enumerate(zip(series, shades, strict=True)):
        tally = Counter(column)
        shares = [tally[level] / max(1, len(column)) for level in levels]
        axes.bar(x + (index + 0.5) * width - 0.32, shares, width, color=colour, alpha=0.8)
    name_ticks(axes.xaxis, x, levels)
    axes.set_ylabel("share" if len(counts) <= MAX_BARS else f"share (the {MAX_BARS} most common)")


def _binned(series: list[list[Level]]) -> tuple[Floats, list[Floats]]:
    """Edges, and each series' density between them. They are not smoothed, so that a spike or a bound shows."""
    columns = [np.array(column, dtype=float) for column in series]
    pooled = np.concatenate(columns)
    low, high = np.quantile(pooled, [TAIL, 1 - TAIL])
    width = (high - low) / min(MAX_BINS + 10 * len(series), max(10, ceil(2 * len(pooled) ** 0.4))) or 1.0
    if (pooled == pooled.round()).all():
        low, width = low // 1 - 0.5, ceil(width)
    edges = low + width * np.arange((high - low) // width + 2)
    return edges, [np.histogram(column, edges)[0] / (max(1, len(column)) * width) for column in columns]


def _overlaid(
    axes: Axes,
    edges: Floats,
    densities: list[Floats],
    shades: Sequence[Any],
    histogram: Histogram | None,
    legend: Legend,
) -> None:
    if histogram:
        data_bars(axes, histogram, legend)
    for density, colour in zip(densities, shades, strict=True):
        _steps(axes, edges, density, colour, 0)
    axes.set_ylabel("density")


def _stacked(
    axes: Axes,
    edges: Floats,
    densities: list[Floats],
    shades: Sequence[Any],
    histogram: Histogram | None,
    titles: list[str],
) -> None:
    """One above another, with the data at the bottom. All are as tall, so that a spike flattens no other."""
    ridges = [(edges, *ridge) for ridge in zip(densities, shades, titles, strict=True)]
    if histogram:
        ridges.insert(0, (edges_of(histogram), np.array(histogram.heights), GREY, "all the data"))
    for floor, (bins, density, colour, _) in enumerate(ridges):
        _steps(axes, bins, floor + 0.9 * density / (density.max() or 1), colour, floor)
    axes.set_yticks(range(len(ridges)), [text(title, 24) for *_, title in ridges])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _steps(axes: Axes, edges: Floats, tops: Floats, colour: Any, floor: float) -> None:
    axes.stairs(tops, edges, baseline=floor, fill=True, facecolor=(colour, 0.3), edgecolor=colour, linewidth=1.1)
