"""The effects that a model's queries ask about, each as a cause, an outcome and the covariates to adjust for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from dcgl.data.study import Study
from dcgl.diagnostics import Span
from dcgl.identify.adjustment import BackDoors
from dcgl.identify.projection import admg_of
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode, evaluate_on
from dcgl.model.domains import BINARY
from dcgl.model.graph import Query
from dcgl.model.printer import show, show_level
from dcgl.planner.term_builder import TermBuilder
from dcgl.stats.conditional import IndependenceTests

MAX_CONTRASTS = 3
"""How many of a cause's named levels are compared with its first."""


@dataclass(frozen=True)
class Effect:
    """The total effect of one node on one outcome, adjusted for the nodes that are `given`."""

    cause: str
    levels: tuple[t.Level, ...]
    """The treated level and the control; or no levels, if the effect is a slope."""
    outcome: t.Term
    given: tuple[str, ...] | None
    """None if no adjustment identifies it."""

    @property
    def cause_label(self) -> str:
        if self.levels in ((), (1.0, 0.0)):
            return self.cause
        return f"{self.cause} = {show_level(self.levels[0])} against {show_level(self.levels[1])}"

    @property
    def outcome_label(self) -> str:
        return self.outcome.name if isinstance(self.outcome, t.Var) else show(self.outcome)

    def contrast(self, study: Study) -> t.Term:
        """The average effect. For a dose it is that of a quarter of a standard deviation more, per unit."""
        assert study.table is not None
        build = TermBuilder(study, self.outcome.span)
        if self.levels:
            treated, control = (build.setting(self.outcome, self.cause, level) for level in self.levels)
            return build.mean(build.op("sub", treated, control), ())
        step = float(np.nanstd(study.table.values[self.cause])) / 4 or 1.0
        step = max(1.0, round(step)) if study.domains[self.cause].kind == "discrete" else step
        shifted = build.setting(self.outcome, self.cause, build.op("add", build.var(self.cause), step))
        return build.op("div", build.mean(build.op("sub", shifted, self.outcome), ()), step)

    def shown_by(self, study: Study) -> tuple[Study, np.ndarray]:
        """The study with the cause and the outcome as numbers, and the rows that show the effect by observation."""
        table = study.table
        assert table is not None
        values, domains = dict(table.values), dict(study.domains)
        rows = table.observational(study.graph.ancestors(t.names_in(self.outcome)))
        if not isinstance(self.outcome, t.Var):
            values[self.outcome_label], domains[self.outcome_label] = evaluate_on(values, self.outcome), BINARY
        if self.levels:
            cause, (treated, control) = values[self.cause], map(encode, self.levels)
            rows &= np.isin(cause, (treated, control)) | np.isnan(cause)
            values[self.cause], domains[self.cause] = np.where(np.isnan(cause), np.nan, cause == treated), BINARY
        return replace(study, table=replace(table, values=values), domains=domains), rows

    def tests(self, study: Study) -> IndependenceTests:
        """Independence tests on the rows that show the effect, with its cause and outcome as numbers."""
        shown, rows = self.shown_by(study)
        assert shown.table is not None
        return IndependenceTests(shown.table, shown.domains, rows)


def effects_in(queries: Iterable[Query], study: Study) -> dict[Effect, Span]:
    """With the first query that asks for each. `study` is without its latents."""
    assert study.table is not None
    graph, admg, effects = study.graph, admg_of(study), dict[Effect, Span]()
    shown = graph.nodes.keys() & study.table.values.keys()
    # A query that names two levels says which way round they go.
    for query in sorted(queries, key=lambda query: bool(query.sweeps)):
        worlds = worlds_of(query)
        for world in (other for other in worlds if {other.world[0].node, *t.names_in(other.body)} <= shown):
            cause = world.world[0].node
            assigned = [other.world[0].value for other in worlds if other.world[0].node == cause]
            for outcome in _outcomes(world.body, graph.descendants([cause]) - {cause}, study):
                given, ends = None, graph.sources(t.names_in(outcome))
                if not graph.nodes[cause].formula and cause not in ends:
                    given = BackDoors(admg, frozenset([cause])).adjustment_set(ends, frozenset())
                given = given if shown.issuperset(given or ()) else None
                for levels in _contrasts(cause, assigned, study):
                    if Effect(cause, levels[::-1], outcome, given) not in effects:
                        effects.setdefault(Effect(cause, levels, outcome, given), query.span)
    return effects


def worlds_of(query: Query) -> list[t.In]:
    """What it reads in worlds that set one node."""
    return [part for part in t.walk(query.term) if isinstance(part, t.In) and len(part.world) == 1]


def _outcomes(body: t.Term, affected: set[str], study: Study) -> Iterator[t.Term]:
    """Each number that is read, and each test of a named level."""
    for part in t.walk(body, (t.In, t.Measure)):
        match part:
            case t.Var(name) if name in affected and not study.domains[name].nominal:
                yield part
            case t.Op("eq", (t.Var(name), t.Const())) if name in affected and study.domains[name].nominal:
                yield part


def _contrasts(cause: str, assigned: list[t.Term], study: Study) -> list[tuple[t.Level, ...]]:
    domain = study.domains[cause]
    if not domain.closed:
        return [()]
    named = tuple(dict.fromkeys(value.value for value in assigned if isinstance(value, t.Const)))
    if len(named) == 2:
        return [named]
    # Among several arms, the one that a rule is set against is the control.
    control = named[0] if len(named) == 1 < len(assigned) and len(domain.levels) > 2 else domain.levels[0]
    others = [level for level in domain.levels if level != control]
    return [(level, control) for level in others[:MAX_CONTRASTS]]
