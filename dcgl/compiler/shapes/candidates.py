"""The families that are tried for a node."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dcgl.data.table import FEW_LEVELS
from dcgl.diagnostics import Source, Span
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.domains import BINARY, Domain
from dcgl.model.parts import parts_of
from dcgl.model.printer import show
from dcgl.model.supports import support_of
from dcgl.units import BUILT_IN, UNITS

MAX_POISSON_MEAN = 100
"""Above it, a Poisson is as good as a rounded Normal and is not worth a fit of its own."""
MIN_ROWS_PER_LEVEL = 10
MIN_ROWS_OFF_SPIKE = 10
TOWERING = 10
"""No family of counts gives one value so many times the mass of its neighbours."""
WILD = 4
"""A value is wild if it lies this many times the width of the central 90% outside it."""
NEAR = 0.5
"""Within how many standard deviations of a natural bound the data must come, for a flow to be given it."""
COARSE = 50
"""Whole numbers whose central 90% is narrower than this are trained on by their mass. For others a density will do."""

COMMON = 0.05
"""The share of the rows off a spike that another value must have, to be a point mass too."""
MAX_POINTS = 3
MAX_SORTED = 2**14
POINTS = 16
"""How many values a Compound takes of each latent, if it has one; two or more share twice as many."""
FREE_FORM_COST = 3

NOWHERE = Span(Source("<family>", ""))
_SPECIAL = ("Beta", "Gamma", "StudentT", "Poisson", "NegativeBinomial")
_SIZES = {"Poisson": 1, "Exponential": 1, "StudentT": 3, "AsymmetricLaplace": 3, "Ordinal": 3, "Flow": 12}


@dataclass(frozen=True)
class Candidate:
    base: str
    empirical: bool = False
    """Whether the residuals' own shape takes the place of the family's."""
    least: float | None = None
    """If it is rounded to whole numbers, the least that it can give."""
    spike: float | None = None
    fence: tuple[float, float] | None = None
    """If a few values are wild, the shape is laid around a centre that is fitted with them drawn in to these limits.
    The mean is still fitted to the values as they are."""
    borrows: tuple[float, float] | None = None
    """If it takes the least-squares mean in place of one of its own, the limits that keep that inside its support."""
    matched: bool = False
    """Whether a flexible family's values are moved to have the fitted mean, because its own is clearly another."""
    parts: tuple["Candidate", ...] = ()
    settings: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of(cls, declared: t.Distribution, values: Tensor | None = None) -> Self:
        """A Uniform among other families has no slope to learn its bounds by, and takes the ends of the values."""
        parts = []
        for part in parts_of(declared):
            if part.family == "Uniform" and values is not None:
                ends = ("low", float(values.min())), ("high", float(values.max()))
                part = replace(part, settings=tuple(end for end in ends if end[0] not in dict(part.written)))
            parts.append(cls.of(part, values))
        return cls(declared.family, spike=declared.spike, parts=tuple(parts), settings=declared.settings)

    @property
    def name(self) -> str:
        """As it can be written in a model."""
        return show(self.distribution)

    @property
    def distribution(self) -> t.Distribution:
        family, parts = "Empirical" if self.empirical else self.base, tuple(part.distribution for part in self.parts)
        return t.Distribution(family, spike=self.spike, parts=parts, settings=self.settings, span=NOWHERE)

    @property
    def is_flexible(self) -> bool:
        """Whether all its numbers are learned by maximum likelihood, and not through a mean and a spread."""
        return self.base not in UNITS or self.base not in BUILT_IN

    @property
    def is_free_form(self) -> bool:
        """Whether it can take nearly any shape, and so has many numbers and many peaks of likelihood."""
        return any(map(self.holds, ("Flow", "Mixture", "Compound")))

    @property
    def body(self) -> "Candidate":
        """Itself; or of a mixture of fixed points and one other family, that family."""
        others = [part for part in self.parts if not (part.base == "Point" and part.settings)]
        return others[0] if self.base == "Mixture" and len(others) == 1 else self

    @property
    def points(self) -> list[float]:
        """The values of those points."""
        return [] if self.body is self else [part.settings[0][1] for part in self.parts if part is not self.body]

    @property
    def is_finite(self) -> bool:
        return FAMILIES[self.base].support in ("binary", "levels")

    @property
    def has_mass(self) -> bool:
        """Whether single values of its family have mass, before any rounding or spike."""
        return any(each.massive for each in support_of(replace(self.distribution, spike=None)))

    @property
    def limits(self) -> tuple[float, float]:
        """Of its mean, off any spike."""
        support = support_of(replace(self.distribution, spike=None))
        return self.borrows or (min(each.low for each in support), max(each.high for each in support))

    @property
    def size(self) -> int:
        """About how many numbers it has. A larger family must win by more than chance."""
        own = sum(1 + part.size for part in self.parts) or _SIZES.get(self.base, 2)
        return own + 2 * self.empirical + (self.spike is not None)

    def cost(self, inverted: bool) -> int:
        """How many draws of a simple family take as long as one of its own; or if `inverted`, as one by its rank."""
        searched = inverted and self.body is self
        return FREE_FORM_COST * (1 + searched * self._special_parts) if self.is_free_form else 1

    @property
    def _special_parts(self) -> int:
        """How many special functions its distribution function calls."""
        own = sum(part._special_parts for part in self.parts) + (self.base in _SPECIAL)
        return own * (POINTS if self.base == "Compound" else 1)

    def holds(self, family: str) -> bool:
        return self.base == family or any(part.holds(family) for part in self.parts)


@dataclass(frozen=True)
class Values:
    """A node's values, where they are present and off any spike."""

    values: Tensor
    counts: Tensor
    spike: float | None = None
    rounded: bool = False
    """Whether the families that are tried must give whole numbers."""

    def simple(self) -> list[Candidate]:
        """Those that suit the support. The first is Normal, whose mean and residuals serve to screen the others."""
        low, high = float(self.values.min()), float(self.values.max())
        names = ["Normal", *["Exponential"] * (low >= 0), *["LogNormal", "Gamma"] * (low > 0)]
        names += ["Beta"] * (low > 0 and high < 1)
        names += [] if self.are_coarse else ["Laplace", "StudentT", "AsymmetricLaplace"]
        found = [self.adapted(Candidate(name)) for name in names]
        if self.rounded and low >= 0 and self.spike is None:
            small = self.counts @ self.values <= MAX_POISSON_MEAN * self.counts.sum()
            found += map(Candidate, ["Poisson"] * bool(small) + ["NegativeBinomial"])
        return found

    def empirical(self, bases: list[str]) -> list[Candidate]:
        found = [Candidate(base, empirical=True) for base in bases if base in ("Normal", "LogNormal")]
        found += [Candidate("Normal", empirical=True, fence=self.fence)] if self.fence else []
        return [*map(self.adapted, found)]

    def flow(self) -> Candidate:
        """Beside any other point masses. It ends at 0, at 1 or at a mass, if the data stays within and comes near."""
        rest = self.values[~torch.isin(self.values, self.values.new_tensor(self.points))]
        low, high, near = float(rest.min()), float(rest.max()), NEAR * float(rest.std())
        masses = [*self.points, *([] if self.spike is None else [self.spike])]
        lows = [each for each in (0.0, *masses) if 0 <= low - each < near]
        highs = [each for each in (*[1.0] * (low >= 0), *masses) if 0 <= each - high < near]
        bounds = [*(("low", each) for each in sorted(lows)[-1:]), *(("high", each) for each in sorted(highs)[:1])]
        flow = Candidate("Flow", settings=() if self.rounded else tuple(bounds))
        points = [Candidate("Point", settings=(("value", each),)) for each in self.points]
        return self.adapted(replace(Candidate("Mixture", parts=(*points, flow)) if points else flow, fence=self.fence))

    def mixture(self) -> Candidate:
        return self.adapted(Candidate("Mixture", parts=(Candidate("Normal"),) * 2))

    def adapted(self, candidate: Candidate) -> Candidate:
        low = float(self.values.min())
        least = (min(low, 1.0) if low >= 0 else -torch.inf) if self.rounded else None
        return replace(candidate, least=least, spike=self.spike)

    @cached_property
    def are_coarse(self) -> bool:
        return bool((self.values == self.values.round()).all()) and self._middle[1] - self._middle[0] < COARSE

    @cached_property
    def points(self) -> list[float]:
        """The values that have a mass of their own besides the spike, as a zero has in earnings that are capped."""
        if self.spike is None or self.are_coarse:
            return []
        distinct, index = self.values.unique(return_inverse=True)
        tally = index.bincount(self.counts)
        towers = tally >= max(MIN_ROWS_OFF_SPIKE, COMMON * float(tally.sum()), TOWERING * float(tally.median()))
        return distinct[towers].tolist() if towers.sum() <= MAX_POINTS and (~towers).sum() >= COARSE else []

    @cached_property
    def fence(self) -> tuple[float, float] | None:
        first, last = self._middle
        reach = WILD * (width := last - first)
        wild = width and (self.values.min() < first - reach or self.values.max() > last + reach)
        return (first - width, last + width) if wild else None

    @cached_property
    def _middle(self) -> list[float]:
        """The ends of the central 90%."""
        some = self.values[:: 1 + len(self.values) // MAX_SORTED].sort().values
        return some[[len(some) // 20, -1 - len(some) // 20]].tolist()


def finite(domain: Domain, values: Tensor, counts: Tensor) -> tuple[Candidate | None, bool]:
    """For a node with no family and few values, the family of those values; and whether it is the first choice."""
    if domain.closed:
        return Candidate("Bernoulli" if domain == BINARY else "Categorical"), True
    if is_settled(domain, values):
        return Candidate("Ordinal"), True
    if not 0 < len(domain.levels) <= FEW_LEVELS:
        return None, False
    rarest = min(float(counts[values == level].sum()) for level in domain.levels)
    return Candidate("Ordinal"), rarest >= MIN_ROWS_PER_LEVEL


def is_settled(domain: Domain, values: Tensor) -> bool:
    """Whether no family but that of its levels can suit the node."""
    return domain.closed or bool(domain.levels and ((values != values.round()).any() or len(values.unique()) == 1))


def readings(domain: Domain, values: Tensor, counts: Tensor) -> list[Values]:
    """The values as they are, and without a value that repeats often.

    A mass and a density cannot be compared, and at a value that repeats the mass is what the data shows. So only whole
    numbers, of which each has a mass, are read both ways.
    """
    whole = bool((values == values.round()).all())
    plain = Values(values, counts, rounded=whole and domain.kind == "discrete")
    if domain.spike is None or counts[off := values != domain.spike].sum() < MIN_ROWS_OFF_SPIKE:
        return [plain]
    towers = counts[~off].sum() > TOWERING * counts[(values - domain.spike).abs() == 1].sum()
    return [*[plain] * (whole and not towers), Values(values[off], counts[off], domain.spike, whole)]
