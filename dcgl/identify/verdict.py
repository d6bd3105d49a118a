"""Verdicts, and how those of a query's terms combine."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

Verdict = Literal["specified", "identified", "assumed", "bounded", "refused"]
STRENGTHS: tuple[Verdict, ...] = get_args(Verdict)


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict
    reasons: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()
    hint: str | None = None
    """For a refusal, what would help."""

    @property
    def reason(self) -> str:
        return "; ".join(self.reasons) or NO_REASON[self.verdict == "specified"]


NO_REASON = (
    "read from the data's distribution: no intervention reaches it",
    "every mechanism that it touches is written out",
)


def refusal(reason: str, hint: str | None = None) -> Judgement:
    return Judgement("refused", (reason,), hint=hint)


def weakest(judgements: Iterable[Judgement]) -> Judgement:
    every = list(judgements)
    verdict = max((each.verdict for each in every), key=STRENGTHS.index, default=STRENGTHS[0])
    if verdict == "refused":
        return next(each for each in every if each.verdict == "refused")
    reasons = dict.fromkeys(reason for each in every for reason in each.reasons)
    assumptions = dict.fromkeys(assumption for each in every for assumption in each.assumptions)
    return Judgement(verdict, tuple(reasons), tuple(assumptions))
