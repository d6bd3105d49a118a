"""The table of families: their parameters and their supports."""

from dataclasses import dataclass, field
from typing import Literal

Constraint = Literal["real", "positive", "nonnegative", "probability", "simplex", "levels", "family"]
Support = Literal["real", "positive", "nonnegative", "count", "binary", "levels", "any"]


@dataclass(frozen=True)
class Family:
    name: str
    support: Support
    parameters: dict[str, Constraint] = field(default_factory=dict)
    learned_shape: bool = False
    """Whether part of it is always learned, so that it cannot be written out."""

    @property
    def numbers(self) -> list[str]:
        """The parameters that are either written out or learned. Levels are neither."""
        return [name for name, constraint in self.parameters.items() if constraint != "levels"]


FAMILIES = {
    family.name: family
    for family in [
        Family("Input", "any", learned_shape=True),
        Family("Normal", "real", {"loc": "real", "scale": "positive"}),
        Family("LogNormal", "positive", {"loc": "real", "scale": "positive"}),
        Family("Exponential", "nonnegative", {"rate": "positive"}),
        Family("Empirical", "real", learned_shape=True),
        Family("Poisson", "count", {"rate": "nonnegative"}),
        Family("Bernoulli", "binary", {"p": "probability"}),
        Family("Categorical", "levels", {"levels": "levels", "probs": "simplex"}),
        Family("Ordinal", "levels", {"levels": "levels"}, learned_shape=True),
    ]
}

# Families of the language that have no unit yet. Of mixtures, only a learned Mixture(Point(value), family) has one.
PLANNED = (
    "Laplace", "StudentT", "AsymmetricLaplace", "Gamma", "Beta", "Uniform", "NegativeBinomial",
    "Truncated", "Flow", "Mixture", "Compound", "Point",
)  # fmt: skip

REQUIREMENTS = {
    "real": "a finite number",
    "positive": "above 0",
    "nonnegative": "0 or more",
    "probability": "between 0 and 1",
    "simplex": "0 or more each, and add up to 1",
    "count": "a whole number, 0 or more",
    "binary": "0 or 1",
}
SIMPLEX_TOLERANCE = 1e-5
