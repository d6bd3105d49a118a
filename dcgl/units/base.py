"""What every unit can do. Parameters and values are float64 tensors that broadcast against one another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import ClassVar, Self

import torch
from torch import Tensor

from dcgl.units.scores import between, log_density, log_mass
from dcgl.units.tensors import device_within

Written = Mapping[str, Tensor]
"""The parameters that the model writes out, and the `levels` of a finite family."""


@dataclass(frozen=True)
class Moments:
    """A regression that a conditioner must fit: the mean of `target`, under one of `dcgl.nn.losses`."""

    loss: str
    """`squared`; `count` for Poisson deviance; `relative` for Gamma deviance; or `class` for cross-entropy."""
    target: Tensor


class Unit(ABC):
    """A node's distribution given its parents, as a function of noise.

    A family is learned in two regressions: of a mean, and then of a spread around that mean. So an expectation is right
    wherever the mean is, whether or not the family's shape suits the data.
    """

    shapes: ClassVar[Mapping[str, tuple[float, float]]] = {}
    """The parameters that neither regression gives, each with the bound that it stays above and a value to start from.
    They are learned by maximum likelihood, and reach `assemble` as if they were written out."""

    @property
    def is_discrete(self) -> bool:
        return False

    @property
    def gumbels(self) -> int:
        """How many Gumbel draws make up its noise, one for each level. It is 0 if the noise is a rank."""
        return 0

    @abstractmethod
    def sample(self, noise: Tensor) -> Tensor:
        """The value that this noise gives."""

    @abstractmethod
    def loglk(self, value: Tensor) -> Tensor:
        """The log-density, or the log-mass of a value that has one."""

    @abstractmethod
    def abduct(self, value: Tensor, uniform: Tensor) -> Tensor:
        """Noise drawn from its posterior given the value, with `uniform` as the source of chance."""

    @property
    @abstractmethod
    def mean(self) -> Tensor: ...

    @property
    @abstractmethod
    def ranked(self) -> "Ranked":
        """The same distribution, with a rank for its noise."""

    @classmethod
    def mean_of(cls, value: Tensor, written: Written) -> Moments | None:
        """The first regression, unless the model writes out what it would give."""
        return None

    @classmethod
    def spread_of(cls, value: Tensor, mean: Tensor | None, written: Written) -> Moments | None:
        """The second regression, if the family has a spread that is not written out."""
        return None

    @classmethod
    def assemble(cls, mean: Tensor | None, spread: Tensor | None, written: Written) -> Self:
        """The unit, from what the regressions give and what is written out."""
        return cls(**written)


class Ranked(Unit):
    """A unit whose noise is its rank, as a standard Normal score, and whose value rises with it."""

    @abstractmethod
    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """The ends of the interval of noise that gives this value. They are equal where the value has no mass."""

    def loglk(self, value: Tensor) -> Tensor:
        return log_mass(*self.scores(value))

    def draw(self, noise: Tensor) -> Tensor:
        """A value with the same distribution as `sample` gives. It need not rise with the noise, and can be cheaper."""
        return self.sample(noise)

    def logmass(self, value: Tensor) -> Tensor:
        """The log-probability of the value itself."""
        return self.loglk(value) if self.is_discrete else torch.full_like(value, -torch.inf)

    def abduct(self, value: Tensor, uniform: Tensor) -> Tensor:
        return between(*self.scores(value), uniform)

    @property
    def mean(self) -> Tensor:
        """By quadrature over the noise, for a unit that has no formula."""
        scores = torch.arange(-8.4, 8.5, 0.2, dtype=torch.float64, device=device_within(self))
        parts = (
            share * self.sample(score) for score, share in zip(scores, log_density(scores).softmax(0), strict=True)
        )
        return reduce(torch.add, parts)

    @property
    def has_counts(self) -> bool:
        """Whether whole numbers have mass."""
        return self.is_discrete

    @property
    def atoms(self) -> list[Tensor]:
        """The values that have mass, apart from whole numbers."""
        return []

    @property
    def has_mass(self) -> bool:
        """Whether any single value has mass."""
        return self.has_counts or bool(self.atoms)

    @property
    def ranked(self) -> "Ranked":
        return self

    @property
    def recorded(self) -> "Ranked":
        """The distribution of its values as a table would show them, which may be to a few decimals."""
        return self

    def where(self, comparison: str, value: Tensor) -> tuple[Tensor, Tensor]:
        """The interval of noise in which the unit's value is `lt`, `le`, `gt`, `ge` or `eq` to the given one."""
        low, high = self.scores(value)
        endless = torch.full_like(low, torch.inf)
        ends = {"lt": (-endless, low), "le": (-endless, high), "gt": (high, endless), "ge": (low, endless)}
        return ends.get(comparison, (low, high))

    def chance(self, comparison: str, value: Tensor) -> Tensor:
        """The probability that a draw compares so with the value."""
        if comparison == "ne":
            return 1 - self.chance("eq", value)
        return torch.where(value.isnan(), value, log_mass(*self.where(comparison, value)).exp())


class Discrete(Ranked):
    """A unit whose every value has mass."""

    @property
    def is_discrete(self) -> bool:
        return True


class Continuous(Ranked):
    """A unit with a density, so that one rank gives each value."""

    @abstractmethod
    def score(self, value: Tensor) -> Tensor:
        """The noise that gives this value: the inverse of `sample`."""

    @abstractmethod
    def loglk(self, value: Tensor) -> Tensor:
        """The log-density."""

    def scores(self, value: Tensor) -> tuple[Tensor, Tensor]:
        score = self.score(value)
        return score, score


def centre_of(mean: Tensor | None, written: Written) -> Tensor:
    """What a spread is measured from."""
    return written["loc"] if mean is None else mean
