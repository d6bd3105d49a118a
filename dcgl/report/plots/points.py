"""An answer's results as columns, and the parts into which its sweeps divide them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import nan

import numpy as np

from dcgl.arrays import Floats
from dcgl.model.terms import Level
from dcgl.planner.answer import AnswerData
from dcgl.planner.caption import Axis, Caption
from dcgl.planner.results import Result
from dcgl.report.tables import show_point


@dataclass(frozen=True)
class PlotPoints:
    """Some of an answer's results. What a result lacks is NaN."""

    answer: AnswerData
    results: Sequence[Result]

    def __len__(self) -> int:
        return len(self.results)

    @property
    def caption(self) -> Caption:
        return self.answer.caption or Caption(self.answer.name)

    @cached_property
    def choices(self) -> list[str]:
        """The values of an answer that names levels. Each is drawn at its place in this list."""
        return sorted({result.value for result in self.answer.results if isinstance(result.value, str)})

    @cached_property
    def value(self) -> Floats:
        values = (result.value for result in self.results)
        return np.array(
            [self.choices.index(value) if isinstance(value, str) else value for value in values], dtype=float
        )

    @cached_property
    def interval(self) -> Floats:
        return np.array([result.interval or (nan, nan) for result in self.results]).T

    @cached_property
    def band(self) -> Floats:
        return np.array([result.band or (nan, nan) for result in self.results]).T

    @cached_property
    def bounds(self) -> Floats:
        return np.array([result.bounds or (nan, nan) for result in self.results]).T

    @cached_property
    def flagged(self) -> np.ndarray:
        return np.array([bool(result.flags) for result in self.results])

    @property
    def numbers(self) -> Floats:
        """Every finite number that is drawn."""
        numbers = np.concatenate([self.value, *self.interval, *self.band, *self.bounds])
        return numbers[np.isfinite(numbers)]

    @cached_property
    def sizes(self) -> dict[str, int]:
        """How many values each variable takes, for those that take several."""
        counts = {name: len(set(self.at(name))) for name in self.results[0].at}
        return {name: count for name, count in counts.items() if count > 1}

    def at(self, name: str) -> list[Level]:
        return [result.at[name] for result in self.results]

    def axis(self, name: str) -> Axis:
        axis = self.caption.axes.get(name, Axis(name, "number"))
        return replace(axis, kind="level") if isinstance(self.results[0].at[name], str) else axis

    def take(self, indices: Iterable[int]) -> "PlotPoints":
        return PlotPoints(self.answer, [self.results[index] for index in indices])

    def sorted_by(self, name: str) -> "PlotPoints":
        return PlotPoints(self.answer, sorted(self.results, key=lambda result: result.at[name]))

    def outline(self, bins: int) -> "PlotPoints":
        """Its ends, and in each of so many bins the extremes of every number, a gap and a flag."""
        if len(self) <= 4 * bins:
            return self
        numbers = np.nan_to_num(
            [self.value, *self.interval, *self.band, *self.bounds, np.isnan(self.value), self.flagged]
        )
        kept = {0, len(self) - 1}
        for part in np.array_split(np.arange(len(self)), bins):
            kept.update(part[numbers[:, part].argmin(1)], part[numbers[:, part].argmax(1)])
        return self.take(sorted(kept))

    def split(self, names: Sequence[str]) -> list["PlotPoints"]:
        """A part for each combination of these variables, in the order of the sweep."""
        parts: dict[tuple[Level, ...], list[Result]] = defaultdict(list)
        for result in self.results:
            parts[tuple(result.at[name] for name in names)].append(result)
        return [PlotPoints(self.answer, results) for results in parts.values()]

    def place(self, names: Iterable[str]) -> str:
        """Where the first point is, as in `t = 1, u = 2`."""
        return show_point({name: self.results[0].at[name] for name in names})
