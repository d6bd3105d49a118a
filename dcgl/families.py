"""The table of families: their parameters and their supports."""

from dataclasses import dataclass, field
from typing import Literal

Constraint = Literal[
    "real", "positive", "nonnegative", "probability", "simplex", "lower", "upper", "levels", "family", "bound", "size"
]
Support = Literal["real", "positive", "nonnegative", "probability", "count", "binary", "levels", "parts", "any"]


@dataclass(frozen=True)
class Family:
    name: str
    support: Support
    """`parts` if the families in it decide."""
    parameters: dict[str, Constraint] = field(default_factory=dict)
    learned_shape: bool = False
    """Whether part of it is always learned, so that it cannot be written out."""

    @property
    def numbers(self) -> list[str]:
        """The parameters that are either written out or learned. Levels, families, bounds and sizes are neither."""
        return [name for name, constraint in self.parameters.items() if constraint in REQUIREMENTS]


FAMILIES = {
    family.name: family
    for family in [
        Family("Input", "any", learned_shape=True),
        Family("Normal", "real", {"loc": "real", "scale": "positive"}),
        Family("LogNormal", "positive", {"loc": "real", "scale": "positive"}),
        Family("Laplace", "real", {"loc": "real", "scale": "positive"}),
        Family("StudentT", "real", {"df": "positive", "loc": "real", "scale": "positive"}),
        Family("AsymmetricLaplace", "real", {"loc": "real", "scale": "positive", "asymmetry": "positive"}),
        Family("Exponential", "nonnegative", {"rate": "positive"}),
        Family("Gamma", "positive", {"shape": "positive", "rate": "positive"}),
        Family("Beta", "probability", {"a": "positive", "b": "positive"}),
        Family("Uniform", "real", {"low": "lower", "high": "upper"}),
        Family("Empirical", "real", learned_shape=True),
        Family("Poisson", "count", {"rate": "nonnegative"}),
        Family("NegativeBinomial", "count", {"mean": "nonnegative", "dispersion": "positive"}),
        Family("Bernoulli", "binary", {"p": "probability"}),
        Family("Categorical", "levels", {"levels": "levels", "probs": "simplex"}),
        Family("Ordinal", "levels", {"levels": "levels"}, learned_shape=True),
        Family("Point", "real", {"value": "real"}),
        Family("Truncated", "parts", {"family": "family", "low": "bound", "high": "bound"}),
        Family("Flow", "real", {"low": "bound", "high": "bound", "bins": "size", "layers": "size"}, learned_shape=True),
        Family("Mixture", "parts", {"weights": "simplex"}),
        Family("Compound", "parts", {"family": "family", "latents": "size"}, learned_shape=True),
    ]
}

EVENT = "Event"
"""It is written as a family, and is a Bernoulli node that stays 1 and ends a unit's rows."""

SIZES = {"bins": (2, 64), "layers": (1, 8), "latents": (1, 4)}
"""The least and the most that each can be."""
MAX_PARTS = 32
"""How many families one can hold, at any depth."""

REQUIREMENTS = {
    "real": "a finite number",
    "positive": "above 0",
    "nonnegative": "0 or more",
    "probability": "between 0 and 1",
    "simplex": "0 or more each, and add up to 1",
    "lower": "below high",
    "upper": "above low",
    "count": "a whole number, 0 or more",
    "binary": "0 or 1",
}
SIMPLEX_TOLERANCE = 1e-5
FINITE_FAMILIES = ("Bernoulli", "Categorical", "Ordinal")
"""They can give their levels any probabilities, so that naming one assumes nothing."""
