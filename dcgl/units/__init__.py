"""The Deep Causal Units. Each is a distribution with given parameters, and can `sample`, `loglk` and `abduct`."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import TypeVar

from dcgl.families import FAMILIES, Constraint, Family, Support
from dcgl.units.base import Continuous, Discrete, Moments, Ranked, Unit
from dcgl.units.bernoulli import Bernoulli
from dcgl.units.beta import Beta
from dcgl.units.categorical import Categorical
from dcgl.units.exponential import Exponential
from dcgl.units.gamma import Gamma
from dcgl.units.laplace import AsymmetricLaplace, Laplace
from dcgl.units.lognormal import LogNormal
from dcgl.units.negative_binomial import NegativeBinomial
from dcgl.units.normal import Normal
from dcgl.units.ordinal import Ordinal
from dcgl.units.point import Point
from dcgl.units.poisson import Poisson
from dcgl.units.student import StudentT
from dcgl.units.uniform import Uniform

UNITS: dict[str, type[Unit]] = {
    unit.__name__: unit
    for unit in (
        Normal, LogNormal, Laplace, StudentT, AsymmetricLaplace, Exponential, Gamma, Beta, Uniform,
        Poisson, NegativeBinomial, Bernoulli, Categorical, Ordinal, Point,
    )
}  # fmt: skip
"""The families that are given by numbers alone. `dcgl.nn.assembly` puts the others together."""
BUILT_IN = frozenset(FAMILIES)

U = TypeVar("U", bound=type[Ranked])
_CONSTRAINTS = ("real", "positive", "nonnegative", "probability")


def register(support: Support, /, **parameters: Constraint) -> Callable[[U], U]:
    """Decorates a `Continuous` or `Discrete` unit, so that models which are read afterwards can name it as a family.

    The keywords are its parameters in order, each with what it must be. The unit is called with them.
    """

    def add(unit: U) -> U:
        name = unit.__name__
        supports = ("count",) if issubclass(unit, Discrete) else _CONSTRAINTS if issubclass(unit, Continuous) else ()
        if not supports:
            raise TypeError(f"{name} must be a subclass of Continuous or Discrete")
        if unit.__abstractmethods__:
            raise TypeError(f"{name} must define {', '.join(sorted(unit.__abstractmethods__))}")
        if not is_dataclass(unit) or {field.name for field in fields(unit)} != parameters.keys():
            raise TypeError(f"{name} must be a dataclass with a field for each parameter, and no other")
        if name in BUILT_IN:
            raise ValueError(f"{name} is a family already; give the class another name")
        if support not in supports:
            raise ValueError(f"the support of {name} must be one of {', '.join(supports)}")
        if not parameters or not set(parameters.values()) <= set(_CONSTRAINTS):
            raise ValueError(f"{name} needs parameters, each of them one of {', '.join(_CONSTRAINTS)}")
        FAMILIES[name], UNITS[name] = Family(name, support, parameters), unit
        return unit

    return add


__all__ = ["UNITS", "Continuous", "Discrete", "Moments", "Ranked", "Unit", "register"]
