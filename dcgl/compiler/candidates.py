"""The families that are tried for a node, and how each becomes a unit."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dcgl.data.table import FEW_LEVELS
from dcgl.model import terms as t
from dcgl.model.domains import BINARY, Domain
from dcgl.model.printer import show_level
from dcgl.units import UNITS, Ranked, Unit
from dcgl.units.base import Written
from dcgl.units.empirical import Empirical
from dcgl.units.lognormal import LogNormal
from dcgl.units.normal import Normal
from dcgl.units.rounded import Rounded
from dcgl.units.spiked import Spiked

MAX_POISSON_MEAN = 100
"""Above it, a Poisson is as good as a rounded Normal and is not worth a fit of its own."""
MIN_ROWS_PER_LEVEL = 10
MIN_ROWS_FOR_SHAPE = 50
MIN_ROWS_OFF_SPIKE = 10
WILD = 4
"""A value is wild if it lies this many times the width of the central 90% outside it."""


@dataclass(frozen=True)
class Candidate:
    base: str
    """The family whose mean and spread are fitted."""
    empirical: bool = False
    """Whether the residuals' own shape takes the place of the family's."""
    least: float | None = None
    """If it is rounded to whole numbers, the least that it can give."""
    spike: float | None = None
    fence: tuple[float, float] | None = None
    """If a few values are wild, the shape is laid around a centre that is fitted with them drawn in to these limits.
    The mean is still fitted to the values as they are."""

    @property
    def name(self) -> str:
        name = "Empirical" if self.empirical else self.base
        return name if self.spike is None else f"Mixture(Point({show_level(self.spike)}), {name})"

    def smooth(self, mean: Tensor | None, spread: Tensor | None, written: Written) -> Unit:
        return UNITS[self.base].assemble(mean, spread, written)

    def wrapped(self, unit: Unit, spiking: Tensor | None) -> Unit:
        """The unit on whole numbers, and with its spike, if this candidate has either."""
        if self.least is not None:
            unit = Rounded(unit.ranked, self.least)
        return unit if self.spike is None or spiking is None else Spiked(self.spike, spiking[..., 1], unit.ranked)


def frame_of(unit: Unit) -> tuple[Tensor, Tensor]:
    """The centre and the scale by which an Empirical unit standardises the residuals of its base."""
    assert isinstance(unit, Normal | LogNormal)
    return unit.mean, unit.scale * unit.mean if isinstance(unit, LogNormal) else unit.scale


def shaped(unit: Unit, knots: Tensor, heights: Tensor, mean: Tensor) -> Ranked:
    return Empirical(*frame_of(unit), knots, heights, mean)


def candidates(declared: t.Distribution | None, domain: Domain, values: Tensor, counts: Tensor) -> list[Candidate]:
    """In order of preference: a later one must be clearly better. `values` are those that are present."""
    if declared and declared.family != "Input":
        rest = values if declared.spike is None else values[values != declared.spike]
        if declared.family == "Empirical":
            return [replace(each, spike=declared.spike) for each in _continuous(rest) if each.empirical]
        return [Candidate(declared.family, spike=declared.spike)]
    if domain.closed:
        return [Candidate("Bernoulli" if domain == BINARY else "Categorical")]

    whole = bool((values == values.round()).all())
    if domain.levels and (not whole or len(values.unique()) == 1):
        return [Candidate("Ordinal")]
    found = _suited(values, counts, whole and domain.kind == "discrete")
    if 0 < len(domain.levels) <= FEW_LEVELS:
        rarest = min(float(counts[values == level].sum()) for level in domain.levels)
        found.insert(0 if rarest >= MIN_ROWS_PER_LEVEL else len(found), Candidate("Ordinal"))
    if domain.spike is not None and counts[off := values != domain.spike].sum() >= MIN_ROWS_OFF_SPIKE:
        spiked = [
            replace(each, spike=domain.spike)
            for each in _suited(values[off], counts[off], whole)
            if each.base != "Poisson"
        ]
        # A mass and a density cannot be compared, and at a value that repeats the mass is what the data shows.
        return [each for each in found if whole and not each.empirical] + spiked
    return found


def _suited(values: Tensor, counts: Tensor, whole: bool) -> list[Candidate]:
    found = [each for each in _continuous(values) if not each.empirical or counts.sum() >= MIN_ROWS_FOR_SHAPE]
    if not whole:
        return found
    low = float(values.min())
    found = [replace(each, least=min(low, 1.0) if low >= 0 else -torch.inf) for each in found]
    return [Candidate("Poisson"), *found] if low >= 0 and counts @ values <= MAX_POISSON_MEAN * counts.sum() else found


def _continuous(values: Tensor) -> list[Candidate]:
    low = float(values.min()) if len(values) else 0.0
    bases = ["Normal", "LogNormal"] if low > 0 else ["Normal"]
    exponential = [Candidate("Exponential")] if low >= 0 else []
    found = [*exponential, *map(Candidate, bases), *(Candidate(base, empirical=True) for base in bases)]
    ends = values.sort().values[[len(values) // 20, -1 - len(values) // 20]] if len(values) else torch.zeros(2)
    (first, last), width = ends.tolist(), float(ends.diff())
    if width and (low < first - WILD * width or values.max() > last + WILD * width):
        found.append(Candidate("Normal", empirical=True, fence=(first - width, last + width)))
    return found
