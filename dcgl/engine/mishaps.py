"""What can be wrong with an answer, in words: errors, flags, and verdicts that the data lowers."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from dcgl.diagnostics import DcglError, Diagnostic
from dcgl.engine.shares import Shares
from dcgl.identify.events import impossible_evidence
from dcgl.identify.verdict import REJECTION_LEVEL, Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.printer import show_level
from dcgl.planner.sweeps import Points

ASSUMED_ABOVE = 0.2
REJECTION_SCORE = NormalDist().inv_cdf(1 - REJECTION_LEVEL)


@dataclass(frozen=True)
class Check:
    flag: str
    threshold: float
    """The share of the population above which a result is flagged."""
    message: str
    hint: str


_EXTRAPOLATES = "there the answer rests on the conditioner's shape, not on data; ask about values that occur"
_EXTRAPOLATIONS = {
    "unusual": "the fit holds for values of {node} that the data hardly shows",
    "strained": "the fit holds for values of {node} with other parents than the data shows them with",
    "apart": "each period's fit holds for the values that {node} takes only in the other",
    "unrecorded": "the fit of {node} holds where it is hardly ever recorded together with its parents",
    "unseen": "the fit of {node} holds for combinations that no row has",
}
CHECKS = {
    "unusual": Check(
        "poor-overlap",
        0.05,
        "the value given to {node} is very unlikely for {share} of the population asked about",
        "for them the answer is extrapolated; ask about a narrower population, or a smaller change",
    ),
    "strained": Check(
        "poor-overlap",
        0.05,
        "for {share} of the population, the formula needs values of {node} that hardly occur with those parents",
        "{node} follows its parents too closely for their effects to be told apart; there the answer is extrapolated",
    ),
    "apart": Check(
        "poor-overlap",
        0.05,
        "in {share} of one period's rows, {node} has values that the other period never shows",
        "how the change is shared out rests on extrapolation there; compare periods that are more alike",
    ),
    "unrecorded": Check(
        "poor-overlap",
        0.05,
        "{node} or a parent of it is nearly always missing in rows like {share} of the population asked about",
        "for them the answer is extrapolated; ask about a population in which they are recorded",
    ),
    "beyond": Check(
        "extrapolation",
        0.001,
        "{node} is taken beyond the values that it has in the data, for {share} of the population asked about",
        _EXTRAPOLATES,
    ),
    "odd": Check("extrapolation", 0.5, "this value of {node} hardly occurs with those of its parents", _EXTRAPOLATES),
    "unseen": Check(
        "extrapolation", 0.001, "{node} is needed for a combination of its parents that no row has", _EXTRAPOLATES
    ),
    "misfit": Check(
        "poor-fit",
        0,
        "the answer rests on the shape of the distribution of {node}, which fits held-out rows poorly",
        "leave its family out or try another, or look for a missing parent",
    ),
    "latent": Check(
        "poor-fit",
        0,
        "the latents behind {node} fit the data worse than a model without them, or their fit did not come to rest",
        "the confounding may be understated; try other families, or a model with another latent",
    ),
    "open": Check(
        "poor-fit",
        0,
        "other mechanisms for {node} and its latents fit the data just as well, and the interval leaves them out",
        "write out enough of the mechanisms, or add children of the latent, for the data to settle the rest",
    ),
    "weak": Check(
        "weak-instrument",
        0,
        "the instrument moves {node} too little for the value to be trusted",
        "the interval allows for that and may have no end; look for a stronger instrument or more rows",
    ),
    "draws": Check(
        "few-effective-draws",
        0,
        "the evidence is so unlikely that few draws carry nearly all the weight",
        "the value and its Monte Carlo error are unreliable; give looser evidence, fewer points, or more `draws`",
    ),
    "rows": Check(
        "few-effective-draws",
        0,
        "fewer than ten rows of the data fit the evidence",
        "the interval does not show how much other such rows would differ; give looser evidence",
    ),
}


def flags_of(shares: Shares, size: int) -> list[tuple[str, ...]]:
    raised: dict[str, Tensor] = {}
    for (kind, _), share in shares.items():
        if check := CHECKS.get(kind):
            raised[check.flag] = raised.get(check.flag, torch.zeros(size, dtype=torch.bool)) | (share > check.threshold)
    flags: list[tuple[str, ...]] = [()] * size
    for flag in sorted(raised):
        for point in raised[flag].nonzero()[:, 0].tolist():
            flags[point] += (flag,)
    return flags


def warnings_of(query: Query, shares: Shares, overall: dict[tuple[str, str], float]) -> list[Diagnostic]:
    """A warning to explain each flag. `overall` has each share for the query as a whole."""
    warnings = []
    for (kind, node), share in shares.items():
        if (check := CHECKS.get(kind)) and (count := int((share > check.threshold).sum())):
            where = f", at {count:,} of {len(share):,} points" if len(share) > 1 else ""
            amount = f"{'up to ' * bool(where)}{overall[kind, node]:.0%}" if overall[kind, node] >= 0.01 else "under 1%"
            message = f"{query.name}: {check.message.format(node=node, share=amount)}{where}"
            warnings.append(
                Diagnostic(check.flag, query.span, message, check.hint.format(node=node), severity="warning")
            )
    return warnings


def lowered(judgement: Judgement, overall: dict[tuple[str, str], float]) -> Judgement:
    for (kind, node), share in overall.items():
        if kind == "impossible" and share > 1e-9:
            reason = f"the model rules out this value of {node} for {share:.0%} of the population (positivity fails)"
            hint = "ask about those for whom the value is possible, or write out the mechanisms downstream"
            return refusal(reason, hint, culprit=[node])
        if kind == "rejected" and share:
            return refusal(
                f"the data rejects {node} at the {REJECTION_LEVEL} level", "look for a missing arrow or confounder"
            )
        if kind in _EXTRAPOLATIONS and share > ASSUMED_ABOVE:
            assumption = f"extrapolation: {_EXTRAPOLATIONS[kind].format(node=node)}"
            if judgement.verdict == "bounded":
                return refusal(f"{judgement.reason}; but they would rest on {assumption}", judgement.hint, "", [node])
            judgement = weakest([judgement, Judgement("assumed", (), (assumption,))])
    return judgement


def impossible(measure: t.Measure, points: Points, point: int, in_rows: bool = False, draws: int = 0) -> DcglError:
    """The error for evidence that has no weight: exactly, or in so many draws."""
    labels = points.take(np.array([point])).labels()
    at = ", ".join(f"{name.partition('#')[0]} = {show_level(value)}" for name, (value,) in labels.items())
    why = f", or is too rare to occur in {draws:,} draws" if draws else ": no row of the data fits it" * in_rows
    return impossible_evidence(measure, " at " * bool(at) + at + why)
