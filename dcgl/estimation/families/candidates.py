"""The candidate families for a node, from what its marginal distribution shows."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

import torch
from torch import Tensor

from dcgl.data.table import FEW_LEVELS
from dcgl.estimation.families.coarsening import Coarsening
from dcgl.estimation.weighted import support
from dcgl.model.domains import BINARY, Domain
from dcgl.nn.family import UNBOUNDED, FamilySpec

MAX_POISSON_MEAN = 100
"""With a greater mean, a Poisson is as good as a rounded Normal and is not worth a fit of its own."""
MIN_ROWS_PER_LEVEL = 10
MIN_ROWS_OFF_POINT = 10
POINT_RATIO = 10
"""No family of counts gives one value so many times the mass of its neighbours."""
OUTLYING = 4
"""An outlier lies this many times the width of the central 90% outside it."""
NEAR = 0.5
"""Within how many standard deviations of a natural bound the data must come, for a flow to be given it."""
COARSE = 50
"""Whole numbers whose central 90% is narrower than this are trained on by their mass. For others a density will do."""
COMMON = 0.05
"""The share of the rows off a point mass that another value must have, to be a point mass too."""
MAX_POINTS = 3
"""The most point masses beside the first."""
MAX_SORTED = 2**14


@dataclass(frozen=True)
class MarginalSample:
    """A node's values where they are present and off its point mass, and how many rows have each."""

    values: Tensor
    counts: Tensor
    point_mass: float | None = None
    rounded: bool = False
    """Whether the candidates must give whole numbers."""
    bounds: tuple[float, float] = UNBOUNDED
    grids: tuple[float, ...] = ()
    """With `bounds`, as the candidates are to have them: see `FamilySpec`."""

    def without(self, point_mass: float | None) -> "MarginalSample":
        """The values off this point mass."""
        off = self.values != (torch.nan if point_mass is None else point_mass)
        return replace(self, values=self.values[off], counts=self.counts[off], point_mass=point_mass)

    @property
    def unheaped(self) -> "MarginalSample":
        """With only its finest grid, and so no heaps."""
        return replace(self, grids=self.grids[:1]) if self.grids[1:] else self

    def simple(self) -> list[FamilySpec]:
        """The simple families that suit the support. The first is Normal, whose residuals serve to screen the rest."""
        low, high = float(self.values.min()), float(self.values.max())
        suits = {"Normal": True, "Exponential": low >= 0, "LogNormal": low > 0, "Gamma": low > 0}
        suits["Beta"] = low > 0 and high < 1
        suits |= dict.fromkeys(("Laplace", "StudentT", "AsymmetricLaplace"), not self.is_coarse)
        candidates = [self.adapted(FamilySpec(name)) for name in suits if suits[name]]
        if self.rounded and low >= 0 and self.point_mass is None:
            if self.counts @ self.values <= MAX_POISSON_MEAN * self.counts.sum():
                candidates.append(FamilySpec("Poisson", grids=self.grids))
            candidates.append(FamilySpec("NegativeBinomial", grids=self.grids))
        return candidates

    def censored(self, incumbent: str) -> list[FamilySpec]:
        """The latent families to try: the usual ones that suit the support, and the best of the uncensored."""
        bases = {"Normal", "LogNormal", incumbent} - {"Poisson", "NegativeBinomial"}
        if self.is_coarse and incumbent != "Normal":  # A family of counts is slow to censor.
            bases.add("NegativeBinomial")
        if self.bounds[0] == 0 and self.point_mass is None:  # It has nothing under 0 to put on the floor.
            bases.discard("Exponential")
        candidates = [replace(family, winsor_limits=self.winsor_limits) for family in self.simple()]
        return [self.adapted(family) for family in candidates if family.base in bases]

    def empirical(self, multiplicative: bool) -> list[FamilySpec]:
        """Empirical shapes: of additive residuals, maybe of multiplicative ones, and one that allows for outliers."""
        candidates = [FamilySpec("Normal", empirical=True)]
        if multiplicative:
            candidates.append(FamilySpec("LogNormal", empirical=True))
        if self.winsor_limits:
            candidates.append(FamilySpec("Normal", empirical=True, winsor_limits=self.winsor_limits))
        return [*map(self.adapted, candidates)]

    def flow(self) -> FamilySpec:
        """A flow beside any further points. It ends at 0, at 1 or at a mass, if the data comes near from one side."""
        rest = self.values[~torch.isin(self.values, self.values.new_tensor(self.points))]
        low, high, near = float(rest.min()), float(rest.max()), NEAR * float(rest.std())
        masses = self.points if self.point_mass is None else [*self.points, self.point_mass]
        bounds = {}
        if lows := [end for end in (0.0, *masses) if 0 <= low - end < near]:
            bounds["low"] = max(lows)
        if highs := [end for end in ([1.0, *masses] if low >= 0 else masses) if 0 <= end - high < near]:
            bounds["high"] = min(highs)
        censoring = FamilySpec("Flow", point_mass=self.point_mass, bounds=self.bounds).censoring
        ends = [(name, end) for name, end in bounds.items() if name not in censoring]
        family = FamilySpec("Flow", settings=() if self.rounded else tuple(ends))
        if points := [FamilySpec("Point", settings=(("value", point),)) for point in self.points]:
            family = FamilySpec("Mixture", parts=(*points, family))
        return self.adapted(replace(family, winsor_limits=self.winsor_limits))

    def mixture(self) -> FamilySpec:
        return self.adapted(FamilySpec("Mixture", parts=(FamilySpec("Normal"),) * 2))

    def adapted(self, candidate: FamilySpec) -> FamilySpec:
        """The family with this point mass, rounded as these values are, and with the bounds that it could pass."""
        start, end = replace(candidate, bounds=UNBOUNDED, mean_limits=None).limits
        floor, cap = self.bounds
        bounds = floor if start < floor else -inf, cap if cap < end else inf
        low, step = float(self.values.min()), self.grids[0] if self.grids else 1.0
        least = None
        if self.rounded or (self.grids and start >= 0):
            least = -inf if low < 0 else 0.0 if self.grids and self.point_mass == 0 else min(low, step)
        return replace(candidate, least=least, point_mass=self.point_mass, bounds=bounds, grids=self.grids)

    @cached_property
    def is_coarse(self) -> bool:
        """Whether the values are whole numbers so close together that a density could not be trained on them."""
        return bool((self.values == self.values.round()).all()) and self._central[1] - self._central[0] < COARSE

    @property
    def reaches_zero(self) -> bool:
        """Whether positive values come down to 0 as those of a Normal censored there do, and a LogNormal's do not."""
        return not self.is_coarse and self._central[0] < float(self.values.median()) / 3

    @property
    def is_dispersed(self) -> bool:
        """Whether no value is negative, and their coefficient of variation is over a half."""
        return bool(self.values.min() >= 0 and 2 * self.values.std() > self.values.mean())

    @property
    def has_gap(self) -> bool:
        """Whether no value lies in some stretch within the central 90%."""
        ends = support(self.values)[1, :-1]
        return bool(((ends > self._central[0]) & (ends < self._central[1])).any())

    @cached_property
    def points(self) -> list[float]:
        """The further values that have a mass of their own, and are neither bounds nor heaps."""
        if self.point_mass is None or self.is_coarse or self.grids[1:]:
            return []
        distinct, index = self.values.unique(return_inverse=True)
        tally = index.bincount(self.counts)
        is_point = tally >= max(MIN_ROWS_OFF_POINT, COMMON * float(tally.sum()), POINT_RATIO * float(tally.median()))
        points = distinct[is_point].tolist() if is_point.sum() <= MAX_POINTS and (~is_point).sum() >= COARSE else []
        return [point for point in points if point not in self.bounds]

    @cached_property
    def winsor_limits(self) -> tuple[float, float] | None:
        """Where to winsorise, if there are outliers."""
        low, high = self._central
        width = high - low
        has_outliers = self.values.min() < low - OUTLYING * width or self.values.max() > high + OUTLYING * width
        return (low - width, high + width) if width and has_outliers else None

    @cached_property
    def _central(self) -> list[float]:
        """The ends of the central 90%."""
        ascending = self.values[:: 1 + len(self.values) // MAX_SORTED].sort().values
        return ascending[[len(ascending) // 20, -1 - len(ascending) // 20]].tolist()


def finite_family(domain: Domain, values: Tensor, counts: Tensor) -> tuple[FamilySpec | None, bool]:
    """For a node with few values, the family with a probability for each; and whether the others must beat it."""
    if domain.closed:
        return FamilySpec("Bernoulli" if domain == BINARY else "Categorical"), True
    if is_only_finite(domain, values):
        return FamilySpec("Ordinal"), True
    if not 0 < len(domain.levels) <= FEW_LEVELS:
        return None, False
    rarest = min(float(counts[values == level].sum()) for level in domain.levels)
    return FamilySpec("Ordinal"), rarest >= MIN_ROWS_PER_LEVEL


def is_only_finite(domain: Domain, values: Tensor) -> bool:
    """Whether no family but that of its levels can suit the node."""
    return domain.closed or bool(domain.levels and ((values != values.round()).any() or len(values.unique()) == 1))


def marginals(plain: MarginalSample, point_mass: float | None, coarsening: Coarsening) -> list[MarginalSample]:
    """The ways to read all of a node's values, in the order to try them: as they are, and with a point mass taken out.

    A mass and a density cannot be compared, and at a value that repeats the mass is what the data shows. So only whole
    numbers, of which each has a mass, are read both ways. A point mass at a floor or a cap bounds the other values.
    """
    values, counts, (floor, cap) = plain.values, plain.counts, coarsening.bounds
    whole = bool((values == values.round()).all())
    point = 0.0 if point_mass is None and not whole and floor == 0 else point_mass
    if point is None or counts[values != point].sum() < MIN_ROWS_OFF_POINT:
        return [plain]
    inflated = replace(plain.without(point), rounded=whole)
    if point in (floor, cap) and not (whole and point == 0):  # Rounding keeps whole numbers above 0 already.
        bounds = (point, inf) if point == floor else (-inf, point)
        inflated = replace(inflated, bounds=bounds, grids=plain.grids or (coarsening.grids if whole else ()))
    is_beyond_counts = counts[values == point].sum() > POINT_RATIO * counts[(values - point).abs() == 1].sum()
    return [plain, inflated] if whole and (plain.grids or not is_beyond_counts) else [inflated]


def censored_marginals(plain: MarginalSample, point_mass: float | None, coarsening: Coarsening) -> list[MarginalSample]:
    """The ways to read all of a node's values as censored: beside a point mass that lies between the bounds; or else
    with none, and with the zeros as one if they are the floor under a cap."""
    floor, cap = coarsening.bounds
    points = [None if point_mass in coarsening.bounds else point_mass]
    if floor == 0 and cap < inf and points == [None]:
        points.append(0.0)
    censored = replace(plain, bounds=coarsening.bounds, grids=plain.grids or coarsening.grids[:1])
    return [censored.without(point) for point in points]
