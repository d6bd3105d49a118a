"""What the checks on an answer find, point by point, and the flags, warnings and lower verdicts that follow."""

from collections import defaultdict
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Indices
from dcgl.diagnostics import DcglError, Diagnostic, listed
from dcgl.engine.check_table import CHECKS
from dcgl.identify.events import impossible_evidence
from dcgl.identify.verdict import REJECTION_LEVEL, Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.printer import show_level
from dcgl.planner.sweeps import Points, Rows

REJECTION_SCORE = NormalDist().inv_cdf(1 - REJECTION_LEVEL)

Checks = dict[tuple[str, str], Tensor]
"""By the kind of check and the node: the share of the population that fails it, as [points].

A kind is a key of `CHECKS`; or "impossible" or "rejected", which refuse the query; or `ESTIMATOR`.
"""
ESTIMATOR = "estimator"
"""The kind under which an estimator's name travels with the checks of the measure that it has estimated."""


def merge(checks: Checks, others: Checks) -> None:
    """Adds `others` to `checks`, keeping the greater failing share where both have a check."""
    for key, share in others.items():
        checks[key] = checks[key].maximum(share.float()) if key in checks else share.float()


def place(checks: Checks, others: Checks, at: Indices, size: int) -> None:
    """Puts the checks at some points among those at all `size` of them."""
    for key, share in others.items():
        if key not in checks:
            checks[key] = share.new_zeros(size, dtype=torch.float32)
        checks[key][at] = share.float()


def over_sweeps(shares: Tensor, axes: list[list[t.Level] | Rows]) -> Tensor:
    """[outer points, these sweeps' points] to [outer points]: the mean over rows, and the worst of other values."""
    sizes = [len(axis.pattern_of) if isinstance(axis, Rows) else len(axis) for axis in axes]
    shares = shares.unflatten(1, sizes or [1])
    for index, axis in enumerate(axes, 1):
        if isinstance(axis, Rows) and axis.table:
            weights = torch.as_tensor(axis.table.counts * axis.table.survey, device=shares.device)
            shares = (shares.movedim(index, -1).double() @ (weights / weights.sum())).unsqueeze(index)
    return shares.flatten(1).amax(1)


def flags_of(checks: Checks, size: int) -> list[tuple[str, ...]]:
    """The flags of each of the `size` points, in alphabetical order."""
    raised: dict[str, Tensor] = {}
    for (kind, _), share in checks.items():
        if (check := CHECKS.get(kind)) and check.is_flag:
            raised[check.code] = (share > check.threshold) | raised.get(check.code, False)
    flags: list[tuple[str, ...]] = [()] * size
    for flag in sorted(raised):
        for point in raised[flag].nonzero()[:, 0].tolist():
            flags[point] += (flag,)
    return flags


def warnings_of(query: Query, checks: Checks, overall: dict[tuple[str, str], float]) -> list[Diagnostic]:
    """One warning for each check that fails, at however many points and nodes. `overall` has the query's shares.

    A check that fails only at nodes and points that an earlier warning with its code has covered gets none.
    """
    failures: dict[str, dict[str, Tensor]] = defaultdict(dict)
    covered: dict[tuple[str, str], Tensor] = {}
    for kind, check in CHECKS.items():
        for node, share in ((node, share) for (other_kind, node), share in checks.items() if other_kind == kind):
            failing = share > check.threshold
            earlier = covered.get((check.code, node), torch.zeros_like(failing))
            if (failing & ~earlier).any():
                failures[kind][node] = failing
            if node:
                covered[check.code, node] = failing | earlier
    warnings = []
    for kind, nodes in failures.items():
        check, (node, *others) = CHECKS[kind], sorted(nodes, key=lambda name: -overall[kind, name])
        failing = torch.stack([*nodes.values()]).any(0)
        worst = overall[kind, node]
        where = f", at {int(failing.sum()):,} of {len(failing):,} points" if len(failing) > 1 else ""
        amount = "under 1%" if worst < 0.01 else f"up to {worst:.0%}" if where else f"{worst:.0%}"
        also = f"; likewise for {listed(others)}" if others else ""
        message = f"{query.name}: {check.message.format(node=node, share=amount)}{where}{also}"
        warnings.append(Diagnostic(check.code, query.span, message, check.hint.format(node=node), severity="warning"))
    return warnings


_HINTS_IF_REJECTED = {
    "parallel": "trends differ before the treatment: make what sets them a parent of the outcome, put the outcome on "
    "another scale, `cluster` by what shares shocks, or assume synthetic; `--report` shows the leads",
    "synthetic": "no mix follows the treated before the treatment: add untreated units that are more like them, or put "
    "the outcome on another scale; `--report` shows the paths",
}


def lowered(judgement: Judgement, overall: dict[tuple[str, str], float]) -> Judgement:
    """The judgement after the checks, given their shares for the query as a whole."""
    for (kind, node), share in overall.items():
        if kind == "impossible" and share > 1e-9:
            reason = f"the model rules out this value of {node} for {share:.0%} of the population (positivity fails)"
            hint = "ask about those for whom the value is possible, or write out the mechanisms downstream"
            return refusal(reason, hint, culprit=[node])
        if kind == "rejected" and share:
            hint = _HINTS_IF_REJECTED.get(node.partition("(")[0], "look for a missing arrow or confounder")
            return refusal(f"the data rejects {node} at the {REJECTION_LEVEL} level", hint)
        if (check := CHECKS.get(kind)) and check.assumption and share > check.assumed_above:
            assumption = check.assumption.format(node=node, share=f"{share:.0%}")
            if judgement.verdict == "bounded":
                return refusal(f"{judgement.reason}; but they would rest on {assumption}", judgement.hint, "", [node])
            judgement = weakest([judgement, Judgement("assumed", (), (assumption,))])
    return judgement


def impossible(measure: t.Measure, points: Points, point: int, in_rows: bool = False, draws: int = 0) -> DcglError:
    """The error for evidence that has no weight: exactly, or in so many draws."""
    labels = points.take(np.array([point])).labels()
    at = ", ".join(f"{name.partition('#')[0]} = {show_level(value)}" for name, (value,) in labels.items())
    why = (
        ": no row of the data fits it" if in_rows else f", or is too rare to occur in {draws:,} draws" if draws else ""
    )
    return impossible_evidence(measure, f" at {at}{why}" if at else why)


def drop_repeated_warning(checks: Checks) -> None:
    """A symptom need not be told of where another flag tells its cause."""
    causes_of_no_support = ("extrapolation", "poor-overlap", "few-effective-draws", "few-clusters")
    for (kind, node), share in list(checks.items()):
        check = CHECKS.get(kind)
        if kind == "determined":
            symptoms = [("unusual", node), ("scarce", node)]
        elif kind == "outlasting":
            symptoms = [("eventless", "")]
        elif check and check.code in causes_of_no_support:
            symptoms = [("unsupported", "")]
        else:
            continue
        for symptom in checks.keys() & symptoms:
            checks[symptom] = checks[symptom] * (share <= CHECKS[kind].threshold)
