"""Everything that a command has to report."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from dcgl.diagnostics import Diagnostic
from dcgl.families import EVENT
from dcgl.model.terms import Level
from dcgl.planner.answer import AnswerData
from dcgl.report.evidence import QueryEvidence

if TYPE_CHECKING:
    from dcgl.model.graph import Node


@dataclass(frozen=True)
class NodeSummary:
    name: str
    family: str | None
    """None for a node whose family is chosen in a fit that has not been made."""
    conditioner: str | None = None
    heldout_loglik: float | None = None
    link: str | None = None
    """How the conditioner's output gives the mean: "identity", "log" or "logit"."""

    @property
    def is_log_linear(self) -> bool:
        """Whether a reader could take the fit for least squares, which it is not."""
        return (self.conditioner, self.link) == ("linear", "log")

    @classmethod
    def declared(cls, node: "Node", heldout_loglik: float | None = None) -> "NodeSummary":
        family = "Deterministic" if node.formula else "Input" if node.is_input else node.family
        return cls(node.name, EVENT if node.is_event else family, None, heldout_loglik)


@dataclass(frozen=True)
class PolicySummary:
    name: str
    treatment: str
    verdict: str
    reason: str
    assumptions: tuple[str, ...] = ()
    hint: str | None = None
    rule: str | None = None
    """Once a tree has been learned, its `if` expression."""
    shares: dict[Level, float] = field(default_factory=dict)
    """Once it has been learned, the share of the rows that it gives each level, with the control first."""


@dataclass
class Report:
    seed: int = 0
    rows: int | None = None
    nodes: list[NodeSummary] = field(default_factory=list)
    answers: list[AnswerData] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)
    assertions_held: int = 0
    policies: list[PolicySummary] = field(default_factory=list)
    evidence: dict[str, QueryEvidence] | None = None
    """By query, if it was asked for."""

    @classmethod
    def merged(cls, reports: list["Report"]) -> "Report":
        """Several models' reports, one after another."""
        merged = cls()
        for report in reports:
            merged.nodes += report.nodes
            merged.answers += report.answers
            merged.policies += report.policies
            merged.diagnostics += report.diagnostics
        return merged

    @property
    def status(self) -> int:
        """The exit status: 1 for an error, 3 for a refusal or a failed assertion, and otherwise 0."""
        errors = {diagnostic.code for diagnostic in self.diagnostics if diagnostic.severity == "error"}
        if errors - {"assertion-failed"}:
            return 1
        verdicts = [*(answer.verdict for answer in self.answers), *(policy.verdict for policy in self.policies)]
        return 3 if errors or "refused" in verdicts else 0
