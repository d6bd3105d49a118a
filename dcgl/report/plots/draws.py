"""The distribution of one column of a sample, over that of the data."""

from collections import Counter
from collections.abc import Sequence
from math import ceil, isfinite
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from dcgl.model.terms import Level
from dcgl.planner.caption import MAX_BINS, TAIL, Histogram
from dcgl.report.plots.marks import data_bars, flags_label
from dcgl.report.plots.points import Points
from dcgl.report.plots.style import Key, colours, text

MAX_SERIES = 8
MAX_BARS = 20


def draws(axes: Axes, points: Points, label: str, key: Key) -> None:
    """A series for each point of the sweep. Many points are pooled."""
    names = list(points.sizes)
    parts = points.split(names) if len(points) <= MAX_SERIES else [points]
    series = [[draw for each in part.results for draw in _finite((each.samples or {})[label])] for part in parts]
    shades = colours(len(parts), all(points.axis(name).kind == "number" for name in names))
    for part, colour in zip(parts, shades, strict=True):
        name = (
            part.place(names) if len(parts) > 1 else f"draws, pooled over {len(points):,} points" if names else "draws"
        )
        key.add(name + " (flagged)" * bool(part.flagged.any()), Patch(color=colour, alpha=0.7, linewidth=0))

    histogram, counts = points.caption.histograms.get(label), Counter(draw for each in series for draw in each)
    if len(counts) <= MAX_BARS or isinstance(next(iter(counts)), str):
        _bars(axes, series, shades, counts, None if histogram and histogram.width else histogram, key)
    else:
        numbers = [np.array(each, dtype=float) for each in series]
        _outlines(axes, numbers, shades, histogram if histogram and histogram.width else None, key)
    if points.flagged.any():
        key.add(flags_label(points), Patch(visible=False))
    axes.set_xlabel(text(label, 44, 2))
    axes.yaxis.grid(True)


def _finite(column: list[Level]) -> list[Level]:
    return [each for each in column if isinstance(each, str) or isfinite(each)]


def _bars(
    axes: Axes,
    series: list[list[Level]],
    shades: Sequence[Any],
    counts: Counter[Level],
    histogram: Histogram | None,
    key: Key,
) -> None:
    seen = dict(zip(histogram.at, histogram.heights, strict=True)) if histogram else {}
    levels = sorted([*dict.fromkeys([*(level for level, _ in counts.most_common()), *seen])][:MAX_BARS])
    x, width = np.arange(len(levels), dtype=float), 0.64 / len(series)
    if seen:
        data_bars(axes, Histogram(tuple(levels), tuple(seen.get(level, 0.0) for level in levels)), key, x)
    for index, (column, colour) in enumerate(zip(series, shades, strict=True)):
        tally = Counter(column)
        shares = [tally[level] / max(1, len(column)) for level in levels]
        axes.bar(x + (index + 0.5) * width - 0.32, shares, width, color=colour, alpha=0.8)
    labels = [text(level, 16) for level in levels]
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 36 else {}
    axes.set_xticks(x, labels, **slant)
    axes.set_ylabel("share" if len(counts) <= MAX_BARS else f"share (the {MAX_BARS} most common)")


def _outlines(
    axes: Axes, series: list[np.ndarray], shades: Sequence[Any], histogram: Histogram | None, key: Key
) -> None:
    """Histograms on common bins. They are not smoothed, so that a spike or a bound shows as it is."""
    pooled = np.concatenate(series)
    low, high = np.quantile(pooled, [TAIL, 1 - TAIL])
    bins = min(MAX_BINS + 10 * len(series), max(10, ceil(2 * len(pooled) ** 0.4)))
    width = (high - low) / bins or 1.0
    if (pooled == pooled.round()).all():
        low, width = low // 1 - 0.5, ceil(width)
    edges = low + width * np.arange(ceil((high - low) / width) + 2)
    if histogram:
        data_bars(axes, histogram, key)
    for column, colour in zip(series, shades, strict=True):
        heights = np.histogram(column, edges)[0] / (max(1, len(column)) * width)
        axes.stairs(heights, edges, fill=True, color=colour, alpha=0.25, linewidth=0)
        axes.stairs(heights, edges, color=colour, linewidth=1.2)
    axes.set_ylabel("density")
