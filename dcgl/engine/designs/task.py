"""What the estimator of a design is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.nn.members import Members
from dcgl.planner.designs.summary import DesignSummary
from dcgl.planner.estimand import rewritten
from dcgl.planner.sweeps import Points

AnyTerm = TypeVar("AnyTerm", bound=t.Term)


@dataclass(frozen=True)
class DesignTask:
    """An estimator takes a term and this, and returns the term as [members, points] with its `Checks`.

    The first `members.folds` members are the estimate, and the others its replicates. It is asked more than once for
    the same term, so it keeps its work with `store.once`.
    """

    points: Points
    store: FactorStore
    members: Members
    summaries: list[DesignSummary]
    """The estimator adds what it has to show."""
    is_diagnosis: bool
    """Whether `diagnose` is asking, which wants every test of the design and has the rows."""
    value: Callable[[t.Term], Tensor] | None = None
    """Any other term that has no sweep variable, as [members or 1, 1]. None where a sample is drawn."""

    def by_member(self, value: Tensor, errors: Tensor) -> Tensor:
        """[members, ...]: the `value` for each fold, and then the value plus each of `errors`, [replicates, ...]."""
        replicates = value + errors[: self.members.replicates].double()
        return torch.cat([value.expand(self.members.folds, *value.shape), replicates])

    def at_each_point(self, term: AnyTerm) -> Iterator[AnyTerm]:
        """The term with constants in place of the sweep variables, point by point. Rows as events stay."""
        points, constants = self.points, dict[t.Term, list[t.Level]]()
        for part in t.walk(term):
            if isinstance(part, t.Field):
                constants[part] = decode(points.cells(part.row, part.node), self.store.declared.domains[part.node].date)
            elif isinstance(part, t.Swept) and not part.is_row:
                constants[part] = decode(points.values[part.name], part.name in points.dates)
        for index in range(points.size):
            here: dict[t.Term, t.Term] = {part: t.Const(at[index], span=part.span) for part, at in constants.items()}
            yield rewritten(term, here.get)  # type: ignore[misc]
