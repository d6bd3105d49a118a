"""The Deep Causal Units. Each is a distribution with given parameters, and can `sample`, `loglk` and `abduct`."""

from dcgl.units.base import Moments, Ranked, Unit
from dcgl.units.bernoulli import Bernoulli
from dcgl.units.categorical import Categorical
from dcgl.units.exponential import Exponential
from dcgl.units.lognormal import LogNormal
from dcgl.units.normal import Normal
from dcgl.units.ordinal import Ordinal
from dcgl.units.poisson import Poisson

UNITS: dict[str, type[Unit]] = {
    unit.__name__: unit for unit in (Normal, LogNormal, Exponential, Poisson, Bernoulli, Categorical, Ordinal)
}

__all__ = ["UNITS", "Moments", "Ranked", "Unit"]
