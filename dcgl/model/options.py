"""The options of `set` and `with`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from dcgl.diagnostics import Log, Span, error, listed, nearest
from dcgl.model.domains import Domain
from dcgl.syntax.tree import Syntax

Settings = dict[str, Any]
"""Options as written at one place."""

MAX_DRAWS = 10_000_000
MAX_HEADS = 12
LEARNER_CLASSES = {
    "table": "table:CellMeans",
    "linear": "linear:Linear",
    "splines": "mars:Mars",
    "index": "projection_pursuit:ProjectionPursuit",
    "anova": "anova:Anova",
    "oblique": "oblique:Oblique",
    "varying": "varying_coefficients:VaryingCoefficientModel",
    "network": "network:Perceptron",
    "trees": "trees:Trees",
    "kernel": "gaussian_process:GaussianProcess",
    "boundary": "boundary:Boundary",
    "heads": "network:MultiHeaded",
    "shared": "network:SharedTrunk",
}
"""The built-in learners, in the order in which they run, with their classes in `dcgl.estimation.learners`. They are
listed here and imported only to fit, since checking a model loads no torch."""
CONDITIONERS = ["auto", *LEARNER_CLASSES]
"""What the option takes. A user's learners are added when they are registered."""
NODE_OPTIONS = ("conditioner", "heads", "width", "depth", "seed")

_RANGES = {"seed": (0, 2**32 - 1), "draws": (1, MAX_DRAWS), "folds": (2, 20), "width": (1, 1024), "depth": (1, 8)}


@dataclass(frozen=True)
class Options:
    seed: int = 0
    level: float = 0.95
    draws: int | None = None
    folds: int = 5
    conditioner: str = "auto"
    width: int = 32
    depth: int = 2
    heads: str | None = None
    """The parent for each of whose levels a network has an output layer."""

    @property
    def is_automatic(self) -> bool:
        """Whether the conditioner is left to model selection."""
        return self.conditioner == "auto"

    @property
    def is_linear(self) -> bool:
        """Whether the model assumes that all that is learned is linear in the parents, on the scale of its link."""
        return self.conditioner == "linear"

    @property
    def is_table(self) -> bool:
        """Whether the model asks for a mean in each combination of the parents' levels."""
        return self.conditioner == "table"

    @property
    def shares_trunk(self) -> bool:
        """Whether the node's network has its hidden layers in common with other nodes'."""
        return self.conditioner == "shared"

    @property
    def is_custom(self) -> bool:
        """Whether the conditioner is a learner that the user has registered."""
        return not self.is_automatic and self.conditioner not in LEARNER_CLASSES

    def updated(self, settings: Settings) -> "Options":
        return replace(self, **settings) if settings else self


def fit_settings(settings: Settings) -> Settings:
    """The settings of a query that call for a fit of its own."""
    return {name: value for name, value in settings.items() if name not in ("seed", "level", "draws")}


def read_settings(options: Iterable[Syntax], log: Log, for_node: bool = False) -> Settings:
    settings: Settings = {}
    for option in options:
        name, value = option.children
        with log.catching():
            if name.text in settings:
                raise error("duplicate", name.span, f"{name.text} is set twice")
            settings[name.text] = _read(name, value)
            if for_node and name.text not in NODE_OPTIONS:
                hint = f"write `set {option.span.text}` for the model; a node takes {listed(NODE_OPTIONS)}"
                raise error("option", name.span, f"{name.text} cannot be set for one node", hint)
    return settings


def _read(name: Syntax, value: Syntax) -> Any:
    known = [field.name for field in fields(Options)]
    if name.text not in known:
        hint = nearest(name.text, known) or f"the options are {listed(known)}"
        raise error("unknown-option", name.span, f"there is no option called {name.text}", hint)
    if name.text == "heads":
        if value.kind != "name":
            raise error("option", value.span, "heads must be the name of a parent, as in heads = treated")
        return value.text
    if name.text == "conditioner":
        if value.text not in CONDITIONERS:
            message = f"conditioner must be one of {listed(CONDITIONERS)}"
            raise error("option", value.span, message, nearest(value.text, CONDITIONERS))
        return value.text
    number = float(value.text) if value.kind == "number" else float("nan")
    if name.text == "level":
        if not 0 < number < 1:
            raise error("option", value.span, "level must be a number between 0 and 1, such as 0.95")
        return number
    low, high = _RANGES[name.text]
    if not (low <= number <= high and number.is_integer()):
        raise error("option", value.span, f"{name.text} must be a whole number from {low} to {high:,}")
    return int(number)


def check_heads(settings: Settings, parents: Mapping[str, Domain], span: Span, log: Log) -> None:
    """`heads` must name one of these nodes, with few levels."""
    if (name := settings.get("heads")) is None:
        return
    if name not in parents:
        log.error("option", span, f"heads must name a parent, and {name} is not one", nearest(name, parents))
    elif parents[name].kind != "unknown" and not 0 < len(parents[name].levels) <= MAX_HEADS:
        message = f"heads needs a parent with at most {MAX_HEADS} levels, and {name} has more values"
        log.error("option", span, message, "leave it out: the default finds interactions")
