"""The plot that suits an answer's shape. Importing this imports matplotlib."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dcgl.planner.answer import AnswerData
from dcgl.planner.caption import MAX_PANELS
from dcgl.report.plots.design import design_panel
from dcgl.report.plots.draws import draws
from dcgl.report.plots.numbers import MAX_FOREST, curves, forest, heat_map, ranked, shares, unit_curves
from dcgl.report.plots.points import PlotPoints
from dcgl.report.plots.style import SERIES, Legend, Plot, image, styled, text
from dcgl.report.tables import in_figures, numbers_of, spaced

__all__ = ["image", "plot"]

WIDTH = 6.4
"""Inches: a page's text, in a paper with one column."""
_LINE = 100
"""Characters of a legend."""

Chart = Callable[..., None]
"""A panel of `numbers`."""


@dataclass(frozen=True)
class Layout:
    panels: Sequence[tuple[str, Callable[..., None]]]
    """Each panel's title, and what draws it, given `axes` and `legend`."""
    height: float = 3.0
    """The height of one panel, in inches."""
    columns: int = 2
    note: str = ""


def plot(answer: AnswerData, axes: Axes | None = None, titled: bool = True) -> Figure:
    """A new figure; or that of `axes`, with the plot drawn in their place."""
    with styled():
        layout, legend = _layout(answer), Legend()
        columns = min(layout.columns, len(layout.panels))
        rows = ceil(len(layout.panels) / columns)
        figure, cells = _cells(axes, rows, columns, layout.height)
        for cell, (title, draw) in zip(cells, layout.panels, strict=False):
            draw(cell, legend=legend)
            cell.set_title(text(title, 90 // columns))
        for cell in cells[len(layout.panels) :]:
            cell.remove()

        handles = list(legend.entries.values())
        labels = [text(label, 60, 2) for label in legend.entries]
        if labels and axes:
            cells[0].legend(handles, labels)
        elif labels:
            lengths = [len(label) + 8 for label in labels]
            across = len(labels) if sum(lengths) <= _LINE else max(1, _LINE // max(lengths))
            figure.legend(handles, labels, loc="outside lower center", ncols=across)
            figure.set_figheight(figure.get_figheight() + 0.2 * ceil(len(labels) / across))
        title = "; ".join(filter(None, [f"{answer.name}: {answer.verdict}" if titled else "", layout.note]))
        if title and not axes:
            figure.suptitle(text(title, 80, 2), x=0.01, ha="left")
            figure.set_figheight(figure.get_figheight() + 0.25)
    return figure


def _cells(axes: Axes | None, rows: int, columns: int, height: float) -> tuple[Figure, list[Axes]]:
    if axes is None:
        figure = Plot(figsize=(WIDTH, rows * height), layout="constrained")
        return figure, list(figure.subplots(rows, columns, squeeze=False).flat)
    root = axes.get_figure(root=True)
    spec = axes.get_subplotspec()
    assert root is not None
    if rows * columns == 1:
        return root, [axes]
    if spec is None:
        raise ValueError("this plot has several panels, so it needs axes that come from subplots()")
    cells = list(spec.subgridspec(rows, columns).subplots(squeeze=False).flat)
    axes.remove()
    return root, cells


def _layout(answer: AnswerData) -> Layout:
    """A design's pictures follow the panels of a sweep, and take the place of that of a single number."""
    if not (answer.design and answer.design.pictures):
        return _results_layout(answer)
    pictures, results = answer.design.pictures[:MAX_PANELS], answer.results
    panels = [("", partial(design_panel, picture=picture)) for picture in pictures]
    if len(results) > 1:
        layout = _results_layout(answer)
        return Layout([*layout.panels, *panels], 2.8, 1 if len(layout.panels) + len(panels) == 2 else 2, layout.note)
    note = in_figures(results[0], numbers_of(results)) if results else answer.reason
    return Layout(panels, 3.4 if len(panels) == 1 else 2.8, note=note)


def _results_layout(answer: AnswerData) -> Layout:
    if not answer.results:
        return Layout([("", partial(_no_numbers, answer=answer))], 1.2)
    whole = PlotPoints(answer, answer.results)
    fixed = whole.place(name for name in answer.results[0].at if name not in whole.sizes)
    if labels := list(answer.results[0].samples or ()):
        cut = f"the first {MAX_PANELS} of {len(labels)} columns" if len(labels) > MAX_PANELS else ""
        shown = [("", partial(draws, points=whole, label=label)) for label in labels[:MAX_PANELS]]
        return Layout(shown, 3.3 if len(labels) == 1 else 2.5, note="; ".join(filter(None, [fixed, cut])))

    chart, names = _chart(whole)
    across = [name for name in whole.sizes if name not in names]
    parts = whole.split(across)
    layers: list[Chart] = [chart]
    if chart is heat_map and answer.verdict == "bounded":
        layers = [partial(heat_map, layer="lower bound"), partial(heat_map, layer="upper bound")]
    elif chart is heat_map and not across and np.isfinite(whole.interval).any():
        layers.append(partial(heat_map, layer="width"))
    chosen = [parts[index] for index in spaced(len(parts), MAX_PANELS // len(layers))]
    panels = [
        (part.place(across), partial(layer, points=part, whole=whole, names=names))
        for part in chosen
        for layer in layers
    ]
    cut = f"{len(chosen)} of {len(parts):,} panels" if len(chosen) < len(parts) else ""
    note = "; ".join(filter(None, [fixed, cut]))
    if chart in (forest, shares):
        return Layout(panels, 0.8 + 0.24 * min(MAX_FOREST, len(parts[0])) + 0.2 * bool(across), 1, note)
    if chart is heat_map:
        return Layout(panels, 4.6 if len(panels) == 1 else 3.5, note=note)
    return Layout(panels, 3.4 if len(panels) == 1 else 2.6, note=note)


def _chart(points: PlotPoints) -> tuple[Chart, list[str]]:
    """The kind of panel, and the variables that it shows. Each value of any other gets a panel of its own."""
    sizes = points.sizes
    if (share := points.caption.share) in sizes and len(points) <= 4 * sizes[share]:
        return shares, [share]
    if share in sizes and len(sizes) == 2:
        return heat_map, sorted(sizes, key=lambda name: name == share)
    numeric = [name for name in sizes if points.axis(name).kind == "number"]
    traced = [name for name in numeric if name in points.caption.histograms]
    along = max(traced or numeric, key=sizes.__getitem__, default=None)
    others = sorted((name for name in sizes if name != along), key=lambda name: -sizes[name])
    is_grid = sum(sizes[name] > 2 for name in numeric) > 1

    if along and (sizes[along] > 3 or is_grid or (sizes[along] == 3 and not others)):
        if not others:
            return curves, [along]
        kind, size = points.axis(others[0]).kind, sizes[others[0]]
        if size <= (8 if traced else len(SERIES) if kind != "number" else 3 if sizes[along] > 6 else 2):
            return curves, [along, others[0]]
        if kind == "row" and points.answer.verdict != "bounded" and not points.choices:
            return unit_curves, [along, others[0]]
        return heat_map, [name for name in sizes if name in (along, others[0])]
    if len(points) <= MAX_FOREST:
        return forest, list(sizes)
    longest = sorted(sizes, key=lambda name: -sizes[name])
    if len(sizes) == 1 or (points.axis(longest[0]).kind == "row" and sizes[longest[0]] > MAX_FOREST):
        return ranked, longest[:1]
    return heat_map, longest[:2]


def _no_numbers(axes: Axes, legend: Legend, answer: AnswerData) -> None:
    why = answer.reason if answer.verdict == "refused" else "it has not been answered"
    axes.text(0, 1, text(f"No numbers: {why}", 90, 6), va="top")
    axes.set_axis_off()
