"""The specification of a family of distributions, with the modifications that adapt it to the data."""

from dataclasses import dataclass, replace
from math import inf, isfinite
from typing import Self

from torch import Tensor

from dcgl.diagnostics import Source, Span
from dcgl.families import FAMILIES
from dcgl.model import terms as t
from dcgl.model.parts import parts_of
from dcgl.model.printer import show
from dcgl.model.supports import support_of
from dcgl.units import BUILT_IN, UNITS

POINTS = 16
"""How many values a Compound takes of each latent, if it has one; two or more share twice as many."""
FREE_FORM_COST = 3
"""About how many draws of a simple family take as long as one of a flow or a mixture."""
SEARCH_STEPS = 4
"""About how many times the search for a mixture's quantile evaluates its distribution function."""
UNBOUNDED = (-inf, inf)
NOWHERE = Span(Source("<family>", ""))
_SPECIAL = ("Beta", "Gamma", "StudentT", "Poisson", "NegativeBinomial")
_SIZES = {"Poisson": 1, "Exponential": 1, "StudentT": 3, "AsymmetricLaplace": 3, "Ordinal": 3, "Flow": 12}


@dataclass(frozen=True)
class FamilySpec:
    """A family as it is fitted. `parts` are the components of a Mixture, or the one family of a Truncated or Compound,
    and `settings` its constants, such as a flow's number of bins."""

    base: str
    empirical: bool = False
    """Whether the residuals' own shape takes the place of the family's."""
    least: float | None = None
    """If it is rounded, the least that it can give. It is rounded to whole numbers, unless it has `grids`."""
    point_mass: float | None = None
    """The place of a point mass that is mixed in."""
    winsor_limits: tuple[float, float] | None = None
    """If there are outliers, the shape is fitted around a centre whose target is winsorised at these limits.
    The mean is still fitted to the values as they are."""
    mean_limits: tuple[float, float] | None = None
    """If it takes the least-squares mean in place of one of its own, the limits that keep that inside its support."""
    matched: bool = False
    """Whether a flexible family's values are moved to have the fitted mean, because its own is clearly another."""
    parts: tuple["FamilySpec", ...] = ()
    settings: tuple[tuple[str, float], ...] = ()
    bounds: tuple[float, float] = UNBOUNDED
    """A floor and a cap. It is censored at each; or truncated, at one that is the place of its point mass."""
    grids: tuple[float, ...] = ()
    """The step that it is rounded to, and then any coarser ones on which its values are heaped."""

    @classmethod
    def of(cls, declared: t.Distribution, values: Tensor | None = None) -> Self:
        """The family of a declared distribution. A Uniform part takes the data's range: its bounds have no gradient."""
        parts = []
        for part in parts_of(declared):
            if part.family == "Uniform" and values is not None:
                ends = ("low", float(values.min())), ("high", float(values.max()))
                part = replace(part, settings=tuple(end for end in ends if end[0] not in dict(part.written)))
            parts.append(cls.of(part, values))
        return cls(declared.family, point_mass=declared.spike, parts=tuple(parts), settings=declared.settings)

    @property
    def name(self) -> str:
        """As it can be written in a model."""
        return show(self.distribution)

    @property
    def distribution(self) -> t.Distribution:
        """In the language of models, where a censored family is a mixture of its bounds and what lies between."""
        family, parts = "Empirical" if self.empirical else self.base, tuple(part.distribution for part in self.parts)
        if not (ends := self.censoring):
            return t.Distribution(family, spike=self.point_mass, parts=parts, settings=self.settings, span=NOWHERE)
        inside = FamilySpec(
            "Truncated", parts=(replace(self, bounds=UNBOUNDED, point_mass=None),), settings=(*ends.items(),)
        )
        points = (FamilySpec("Point", settings=(("value", end),)) for end in ends.values())
        return FamilySpec("Mixture", point_mass=self.point_mass, parts=(*points, inside)).distribution

    @property
    def censoring(self) -> dict[str, float]:
        """The bounds at which it is censored, as `low` and `high`."""
        ends = zip(("low", "high"), self.bounds, strict=True)
        return {name: end for name, end in ends if isfinite(end) and end != self.point_mass}

    @property
    def is_flexible(self) -> bool:
        """Whether all its parameters are learned by maximum likelihood, and not through a mean and a spread."""
        return self.base not in UNITS or self.base not in BUILT_IN or bool(self.censoring)

    @property
    def is_free_form(self) -> bool:
        """Whether it can take nearly any shape, and so has many parameters and many local optima."""
        return any(map(self.holds, ("Flow", "Mixture", "Compound")))

    @property
    def body(self) -> "FamilySpec":
        """Itself; or of a mixture of fixed points and one other family, that family."""
        others = [part for part in self.parts if not (part.base == "Point" and part.settings)]
        return others[0] if self.base == "Mixture" and len(others) == 1 else self

    @property
    def points(self) -> list[float]:
        """The values of the fixed points that are mixed with its `body`."""
        return [] if self.body is self else [part.settings[0][1] for part in self.parts if part is not self.body]

    @property
    def is_finite(self) -> bool:
        return FAMILIES[self.base].support in ("binary", "levels")

    @property
    def has_mass(self) -> bool:
        """Whether single values of its family have mass, before any rounding or spike."""
        return any(piece.has_mass for piece in support_of(replace(self.distribution, spike=None)))

    @property
    def limits(self) -> tuple[float, float]:
        """The least and greatest values that its mean can have, leaving any spike aside."""
        support = support_of(replace(self.distribution, spike=None))
        return self.mean_limits or (min(piece.low for piece in support), max(piece.high for piece in support))

    @property
    def size(self) -> int:
        """About how many parameters it has, by which model selection penalises it."""
        parameters = sum(1 + part.size for part in self.parts) or _SIZES.get(self.base, 2)
        return parameters + 2 * self.empirical + (self.point_mass is not None) + len(self.grids[1:])

    def cost(self, inverted: bool) -> int:
        """How many draws of a simple family take as long as one of its own; or if `inverted`, as one by its rank."""
        searched = inverted and self.body is self
        cost = FREE_FORM_COST * (1 + searched * SEARCH_STEPS * self._special_parts) if self.is_free_form else 1
        return cost * FREE_FORM_COST if inverted and self.grids[1:] else cost

    @property
    def _special_parts(self) -> int:
        """How many special functions its distribution function calls."""
        calls = sum(part._special_parts for part in self.parts) + (self.base in _SPECIAL)
        return calls * (POINTS if self.base == "Compound" else 1)

    def holds(self, family: str) -> bool:
        """Whether it is that family, or has it as a component at any depth."""
        return self.base == family or any(part.holds(family) for part in self.parts)
