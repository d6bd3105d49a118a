"""Verdicts, and how those of a query's terms combine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Verdict = Literal["specified", "identified", "assumed", "bounded", "refused"]
STRENGTHS: tuple[Verdict, ...] = get_args(Verdict)

Gap = Literal["", "coupling", "identity", "latent"]
"""What the data leaves open that an assumption could settle: how a node's noise carries across worlds, a
distribution under an intervention, or a latent itself."""

REJECTION_LEVEL = 0.001
MODEL_HINT = "to take the fitted mechanisms and latents as true, add `assuming model`"


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    hint: str | None = None
    """Where there is no value, what would help."""
    gap: Gap = ""
    culprit: tuple[str, ...] = ()
    """Where there is no value, the nodes that are to blame."""

    @property
    def reason(self) -> str:
        if self.verdict == "specified":
            return "every mechanism that it touches is written out"
        return "; ".join(self.reasons) or "no intervention reaches it, so the data's distribution gives it"


def refusal(reason: str, hint: str | None = None, gap: Gap = "", culprit: Iterable[str] = ()) -> Judgement:
    return Judgement("refused", (reason,), hint=hint, gap=gap, culprit=tuple(sorted(set(culprit))))


def weakest(judgements: Iterable[Judgement]) -> Judgement:
    every = list(judgements)
    verdict = max((each.verdict for each in every), key=STRENGTHS.index, default=STRENGTHS[0])
    worst = [each for each in every if each.verdict == verdict]
    if verdict == "refused":
        return min(worst, key=lambda each: bool(each.gap))
    reasons = dict.fromkeys(reason for each in (worst if verdict == "bounded" else every) for reason in each.reasons)
    assumptions = dict.fromkeys(assumption for each in every for assumption in each.assumptions)
    gap: Gap = next((each.gap for each in every if each.gap), "")
    hint, culprit = next(((each.hint, each.culprit) for each in worst), (None, ()))
    return Judgement(verdict, tuple(reasons), tuple(assumptions), hint, gap, culprit)
