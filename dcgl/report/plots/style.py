"""How plots look, and how they are saved. Users' text is drawn as text, never as TeX."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from math import ceil
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, font_manager, rc_context
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from dcgl.model.terms import Level
from dcgl.report.tables import printable, show_cell

BLUE, AMBER, RED, GREY, INK = "#0072b2", "#b87400", "#c4271c", "#8a8f98", "#22262c"
SERIES = (BLUE, "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#6b4c9a")
BOUNDS: dict[str, Any] = {"facecolor": "#fdf3dc", "edgecolor": AMBER, "hatch": "////", "linewidth": 1.0}
FLAGGED: dict[str, Any] = {"marker": "x", "color": RED, "linestyle": "", "markersize": 5, "zorder": 5}

_WIDE_FONTS = ("Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Arial Unicode MS")
_RC: dict[Any, Any] = {
    "font.size": 9, "axes.titlesize": 9, "figure.titlesize": 10, "legend.fontsize": 8, "legend.title_fontsize": 8,
    "xtick.labelsize": 8, "ytick.labelsize": 8, "text.usetex": False, "text.parse_math": True,
    "text.color": INK, "axes.labelcolor": INK, "xtick.color": INK, "ytick.color": INK, "axes.edgecolor": GREY,
    "axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True, "axes.formatter.useoffset": False,
    "grid.color": "#e6e8eb", "grid.linewidth": 0.6, "legend.frameon": False, "hatch.linewidth": 0.5,
    "figure.constrained_layout.w_pad": 0.08, "figure.constrained_layout.h_pad": 0.06,
    "svg.fonttype": "none", "svg.hashsalt": "dcgl", "pdf.fonttype": 42,
}  # fmt: skip


class Plot(Figure):
    """A figure that a notebook shows, whether or not pyplot is in use."""

    def _repr_svg_(self) -> str:
        return image(self, "svg").decode()


@dataclass
class Legend:
    """All the panels of a plot share one."""

    entries: dict[str, Artist] = field(default_factory=dict)

    def add(self, label: str, handle: Artist) -> None:
        self.entries.setdefault(label, handle)


@contextmanager
def styled() -> Iterator[None]:
    installed = set(font_manager.get_font_names())
    fonts = ["DejaVu Sans", *(name for name in _WIDE_FONTS if name in installed), "sans-serif"]
    with rc_context(_RC | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # An SVG leaves the glyph to its viewer's fonts.
        yield


def image(figure: Figure, kind: str) -> bytes:
    """The figure as a file of this kind, such as `svg`. The same figure always gives the same bytes."""
    file = BytesIO()
    with styled():
        figure.savefig(file, format=kind, dpi=200, metadata={"Date": None} if kind == "svg" else None)
    return file.getvalue()


def text(words: Level, width: int = 80, lines: int = 1) -> str:
    """A label, folded and cut to fit."""
    label = printable(show_cell(words))
    label = label if len(label) <= width * lines else label[: width * lines - 1] + "…"
    if len(label) > width:
        even = min(width, len(label) // ceil(len(label) / width) + 10)
        label = fill(label.replace(" = ", "\xa0=\xa0"), even).replace("\xa0", " ")
    return label.replace("$", r"\$")


def colours(count: int, ordered: bool) -> Sequence[Any]:
    """Colours that the colour-blind can tell apart. They run from dark to light if the series have an order."""
    if count <= (2 if ordered else len(SERIES)):
        return SERIES[:count]
    return [tuple(colour) for colour in colormaps["viridis"](np.linspace(0.1, 0.8, count))]
