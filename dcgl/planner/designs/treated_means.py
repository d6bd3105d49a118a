"""The terms of `parallel` and `synthetic`: means over the rows of treated units."""

from dataclasses import dataclass
from typing import ClassVar

from dcgl.diagnostics import listed
from dcgl.model import terms as t
from dcgl.model.graph import Assumption
from dcgl.model.printer import show
from dcgl.planner.estimand import Slope

ESTIMATED = t.Measure | t.DesignTerm | t.Param | Slope
"""Numbers that are themselves estimated. In evidence, as in `size > median(size)`, they count as fixed."""


@dataclass(frozen=True)
class TreatedMean(t.DesignTerm):
    """The mean of `target` over the rows, of units that are ever treated, in which the `evidence` holds."""

    method: ClassVar[str] = "enumeration"
    estimator: ClassVar[str] = "sample"

    treated: t.Term
    """The event that a row is treated."""
    target: t.Term
    evidence: tuple[t.Term, ...]

    def __str__(self) -> str:
        return show(t.Measure("E", (self.target,), self.evidence, span=self.span))

    @property
    def name(self) -> str:
        """What tells its design from the model's others."""
        return show(self.treated)

    def steps(self) -> list[str]:
        return [f"find each unit's first period with {show(self.treated)}", "average over the rows asked about"]


@dataclass(frozen=True)
class ImputedMean(TreatedMean):
    """A treated mean whose `target` has brackets only on the `outcome`, which assign only the treatment."""

    kind: ClassVar[str]
    test: ClassVar[str]
    """How the assumption is tested, in words."""

    outcome: str
    covariates: tuple[str, ...] = ()

    @property
    def assumption(self) -> Assumption:
        return Assumption(self.kind, t.names_in(self.treated)[0], self.outcome)

    @property
    def name(self) -> str:
        return str(self.assumption)

    def steps(self) -> list[str]:
        find, average = super().steps()
        return [find, *self.imputation_steps(), average, self.test]

    def imputation_steps(self) -> list[str]:
        raise NotImplementedError


@dataclass(frozen=True)
class ParallelTrends(ImputedMean):
    kind = "parallel"
    method = "difference in differences"
    estimator = "imputation"
    test = "test whether any cohort's trend differs before its treatment"

    def imputation_steps(self) -> list[str]:
        trends = f", and to each period's slopes in {listed(self.covariates)}" if self.covariates else ""
        learned = ["cross-fit any further trend in the covariates, and weigh the never treated by their odds"]
        return [
            *(learned if self.covariates else []),
            f"fit {self.outcome} in the untreated rows to effects of the unit and the period{trends}",
            f"predict the untreated {self.outcome} of each row from its unit's earlier rows",
        ]


@dataclass(frozen=True)
class SyntheticControl(ImputedMean):
    kind = "synthetic"
    method = "synthetic control"
    estimator = "synthetic difference in differences"
    test = "do the same for each untreated unit as a placebo, and test whether the cohort is followed as closely"

    def imputation_steps(self) -> list[str]:
        return [
            f"for each cohort, find the mix of untreated units that follows its {self.outcome} before treatment",
            "weigh those periods so that they resemble the later ones, and carry the gap in them forward",
        ]


def is_since(term: t.Term) -> bool:
    return isinstance(term, t.Op) and term.name == "since"
