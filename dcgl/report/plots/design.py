"""The panel of a design's own picture."""

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from dcgl.planner.designs.summary import Picture
from dcgl.report.plots.style import GREY, Legend, colours, text


def design_panel(axes: Axes, legend: Legend, picture: Picture) -> None:
    labels = list(dict.fromkeys(series.label for series in picture.series))
    palette = dict(zip(labels, colours(len(labels), ordered=False), strict=True))
    for mark in picture.marks:
        axes.axvline(mark, color=GREY, linewidth=0.8, linestyle="--")
    if picture.shows_zero:
        axes.axhline(0, color=GREY, linewidth=0.8)
    for series in picture.series:
        colour, is_stepped = palette[series.label], series.style == "steps"
        handle: Artist
        if series.style == "points":
            (handle,) = axes.plot(series.x, series.y, "o", color=colour, markersize=3.5)
            if series.low:
                axes.vlines(series.x, series.low, series.high, color=colour, linewidth=1)
        else:
            (handle,) = axes.plot(series.x, series.y, color=colour, drawstyle="steps-post" if is_stepped else "default")
            if series.low:
                ends = np.array(series.low), np.array(series.high)
                axes.fill_between(series.x, *ends, step="post" if is_stepped else None, color=colour, alpha=0.15, lw=0)
        legend.add(series.label, handle)
    if picture.x_is_date:
        axes.xaxis_date()
    axes.set_xlabel(text(picture.x_label, 60))
    axes.set_ylabel(text(picture.y_label, 36, 2))
