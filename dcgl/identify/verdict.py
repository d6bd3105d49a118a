"""Verdicts, and how those of a query's terms combine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Verdict = Literal["specified", "identified", "assumed", "bounded", "refused"]
STRONGEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)

Gap = Literal["", "coupling", "identity", "latent"]
"""What the data leaves open that an assumption could settle: how a node's noise carries across worlds, a
distribution under an intervention, or a latent itself."""

REJECTION_LEVEL = 0.001
"""The level at which an assumption's implications are tested. It is low, so that chance seldom overrules one."""
MODEL_HINT = "to take the fitted mechanisms and latents as true, add `assuming model`"


@dataclass(frozen=True)
class Judgement:
    """A verdict, with its reasons and assumptions."""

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
    """The judgement of something that needs all of these: the weakest verdict, with everyone's assumptions."""
    every = list(judgements)
    verdict = max((part.verdict for part in every), key=STRONGEST_FIRST.index, default=STRONGEST_FIRST[0])
    worst = [part for part in every if part.verdict == verdict]
    if verdict == "refused":
        return min(worst, key=lambda part: bool(part.gap))
    reasons = dict.fromkeys(reason for part in (worst if verdict == "bounded" else every) for reason in part.reasons)
    assumptions = dict.fromkeys(assumption for part in every for assumption in part.assumptions)
    gap: Gap = next((part.gap for part in every if part.gap), "")
    hint, culprit = next(((part.hint, part.culprit) for part in worst), (None, ()))
    return Judgement(verdict, tuple(reasons), tuple(assumptions), hint, gap, culprit)
