"""`parallel` and `synthetic`: what treated rows would have shown untreated, from their own past and from other units.

Both give the mean of the untreated outcome in any group of treated rows. So they settle the mean of every expression
that is linear in it.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from dcgl.data.history import lag_in_column
from dcgl.data.roles import group_nodes, panel_nodes, time_nodes
from dcgl.data.study import Study
from dcgl.diagnostics import DcglError, error, listed
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.arithmetic import fold
from dcgl.model.graph import BEFORE_AND_AFTER, Assumption, Graph
from dcgl.model.printer import show, show_name
from dcgl.planner.designs.question import Question
from dcgl.planner.designs.treated_means import (
    ESTIMATED,
    ImputedMean,
    ParallelTrends,
    SyntheticControl,
    TreatedMean,
    is_since,
)
from dcgl.planner.designs.treatment import arms, check_rows, treated_event
from dcgl.planner.estimand import Estimand, rewritten
from dcgl.planner.ranges import point
from dcgl.planner.sweeps import row_events
from dcgl.planner.term_builder import TermBuilder, at_nodes, conjuncts


def estimand(question: Question) -> Estimand | None:
    """A measure among treated rows shares the design's rows if any other in its query needs the design."""
    measure, graph = question.measure, question.judge.observed.graph
    assumed = [assumption for assumption in question.assumptions if assumption.kind in BEFORE_AND_AFTER]
    assumed = [assumption for assumption in assumed if {assumption.cause, assumption.effect} <= graph.nodes.keys()]
    for assumption in assumed:
        if _needs(measure, assumption, graph):
            return _MeasureUnderDesign(question, assumption).estimand()
    others = [part for part in t.walk(question.whole) if isinstance(part, t.Measure)]
    for assumption in assumed:
        if any(_needs(other, assumption, graph) for other in others) and (
            (under_design := _MeasureUnderDesign(question, assumption)).fault() is None
        ):
            return under_design.estimand()
    return _described(question) if any(_since_in(measure)) else None


def hint(question: Question) -> str | None:
    """The hint that names these designs, for a two-level treatment in a model whose rows have times."""
    graph, measure = question.judge.observed.graph, question.measure
    causes = {part.node for part in t.assignments_in(measure)}
    if not (graph.data and graph.data.time and len(causes) == 1 and causes <= graph.nodes.keys()):
        return None
    affected = graph.descendants(causes) - causes
    effects = [name for arg in measure.args for name in t.names_in(arg) if name in affected]
    if not (effects and question.judge.observed.domains[min(causes)].may_be_event):
        return None
    arrow = f"{show_name(min(causes))} -> {show_name(effects[0])}"
    return f"for the effect on the treated, from before and after, assume parallel({arrow}) or synthetic({arrow})"


def stated_designs(study: Study) -> list[ImputedMean]:
    """A term for each of the model's own assumptions that the table can be fitted under. It asks for nothing."""
    designs = []
    for assumption in (stated for stated in study.graph.assumptions if stated.kind in BEFORE_AND_AFTER):
        build = TermBuilder(study, study.graph.nodes[assumption.effect].span)
        nothing = t.Const(0.0, span=build.span)
        with suppress(DcglError):
            treated = treated_event(assumption.cause, build, nothing)
            _check_model(assumption, build)
            check_rows(treated, build, compares=True)
            designs.append(_imputed_mean(assumption, treated, nothing, (), build))
    return designs


def _imputed_mean(
    assumption: Assumption, treated: t.Term, target: t.Term, evidence: tuple[t.Term, ...], build: TermBuilder
) -> ImputedMean:
    if assumption.kind == "synthetic":
        return SyntheticControl(treated, target, evidence, assumption.effect, span=build.span)
    covariates = _covariates(build.study.graph, assumption.cause, assumption.effect)
    return ParallelTrends(treated, target, evidence, assumption.effect, covariates, span=build.span)


def _covariates(graph: Graph, cause: str, effect: str) -> tuple[str, ...]:
    """The outcome's parents that the treatment cannot affect, but for those that the fixed effects stand for."""
    affected = graph.descendants([cause])
    mechanisms = {effect} | (graph.sources([effect]) & affected - {cause})
    parents = {parent for name in mechanisms for parent in graph.nodes[name].parents} - affected
    groups = group_nodes(graph, cause) if graph.nodes[cause].formula else ()
    return tuple(sorted(parents.difference(time_nodes(graph), panel_nodes(graph), groups)))


def _since_in(term: t.Term) -> Iterator[t.Term]:
    return filter(is_since, t.walk(term))


def _needs(measure: t.Measure, assumption: Assumption, graph: Graph) -> bool:
    """Whether the measure reads the outcome where the treatment is set, or a cause that acts only through it."""
    causes = graph.ancestors([assumption.cause]) - (set(graph.nodes[assumption.effect].parents) - {assumption.cause})
    effects = graph.descendants([assumption.effect])
    return any(
        causes.intersection(assignment.node for assignment in part.world)
        and effects.intersection(t.names_in(part.body))
        for term in t.children(measure)
        for part in t.walk(at_nodes(term), (t.Measure,))
        if isinstance(part, t.In)
    )


def _described(question: Question) -> Estimand:
    """A measure that has `since` and no design. Only the rows themselves can answer it."""
    measure, build = question.measure, question.build
    treatment = t.names_in(next(_since_in(measure)))[0]
    if t.assignments_in(measure):
        reason = f"nothing says what a unit would have shown so long after {treatment} began, had it not been treated"
        return Estimand(refusal(reason, hint(question), culprit=[treatment]))
    treated = treated_event(treatment, build, question.whole)
    evidence = tuple(map(at_nodes, conjuncts(measure.evidence)))
    check_rows(treated, build, compares=False)
    if fault := _fault_of_form(measure, treated, evidence, build):
        return Estimand(fault)
    term = TreatedMean(treated, at_nodes(build.target(measure)), evidence, span=measure.span)
    judgement = weakest([Judgement("identified"), question.judge.at_random(t.names_in(measure, ()))])
    return Estimand(judgement, term, point(term))


@dataclass(frozen=True)
class _MeasureUnderDesign:
    """One measure under one assumption."""

    question: Question
    assumption: Assumption

    def estimand(self) -> Estimand:
        question, assumption, build = self.question, self.assumption, self.question.build
        treated = self._treated
        self._check_only_design()
        _check_model(assumption, build)
        check_rows(treated, build, compares=True)
        if fault := self.fault():
            return Estimand(fault)
        term = _imputed_mean(assumption, treated, self._as_placebo(self._target), self._evidence, build)
        reason = f"untreated, {assumption.effect} is a weighted mix of the untreated units', plus its own earlier gap"
        if isinstance(term, ParallelTrends):
            alike = f" with the same {listed(term.covariates)}" if term.covariates else ""
            reason = f"untreated, {assumption.effect} changes as it does in the untreated units{alike}"
        read = [assumption.cause, assumption.effect, *term.covariates, *t.names_in(question.measure, ())]
        judgement = weakest([Judgement("assumed", (reason,), (str(assumption),)), question.judge.at_random(read)])
        return Estimand(judgement, term, point(term))

    def fault(self) -> Judgement | None:
        """The refusal, if the assumption does not settle the measure."""
        measure, build, cause, effect = self.question.measure, self.question.build, *self._ends
        graph, name = build.study.graph, self.assumption
        if not set(t.names_in(measure, ())) <= graph.nodes.keys():
            return refusal(f"{name} says nothing of a latent")
        if fault := _fault_of_form(measure, self._treated, self._evidence, build):
            return replace(fault, reasons=(f"{cause} and {effect} may share hidden causes, and {fault.reason}",))
        brackets = [part for term in (self._target, *self._evidence) for part in t.walk(term) if isinstance(part, t.In)]
        for bracket in brackets:
            nodes = [assignment.node for assignment in bracket.world]
            if nodes != [cause] or t.names_in(bracket.body) != (effect,) or not _is_fixed(bracket.world[0].value):
                reason = f"{name} settles {effect} with {cause} set to one level, and not `{show(bracket)}`"
                return refusal(reason, f"ask for att({cause}, {effect})", culprit=[cause, effect])
        affected = graph.descendants(self._ends) - {cause}
        if chosen := affected.intersection(read for event in self._evidence for read in t.names_in(event)):
            reason = f"{min(chosen)} follows the treatment, so rows that are chosen by it need not obey {name}"
            return refusal(reason, "give evidence on what the treatment cannot affect", culprit=chosen)
        if chosen := affected & build.study.selected:
            reason = f"`where` selects rows by {min(chosen)}, which follows the treatment, so they need not obey {name}"
            return refusal(reason, "keep all the rows", culprit=chosen)
        for covariate in _covariates(graph, cause, effect) if name.kind == "parallel" else ():
            if source := lag_in_column(covariate, graph.ordered(affected), build.study.table):
                reason = (
                    f"{covariate} is the last period's {source}, which follows the treatment, so it is no covariate"
                )
                return refusal(reason, f"leave {covariate} out of the parents of {effect}", culprit=[covariate])
        if not _is_linear(self._target, affected, bool(build.two_levels(effect)), arms(self._treated, build)[1]):
            reason = f"{name} settles the mean of the untreated {effect}, and `{show(self._target)}` needs more"
            advice = f"make a node of the expression, as in `node high from {effect} > 0`, and assume it of that"
            return refusal(reason, advice, culprit=[cause, effect])
        return None

    @cached_property
    def _treated(self) -> t.Term:
        return treated_event(self.assumption.cause, self.question.build, self.question.whole)

    @property
    def _ends(self) -> tuple[str, str]:
        return self.assumption.cause, self.assumption.effect

    @property
    def _target(self) -> t.Term:
        return self._simplified(self.question.build.target(self.question.measure))

    @property
    def _evidence(self) -> tuple[t.Term, ...]:
        return tuple(conjuncts(map(self._simplified, self.question.measure.evidence)))

    def _simplified(self, term: t.Term) -> t.Term:
        """With brackets only on nodes that they can change, and the formulas of such nodes written out."""
        graph = self.question.judge.observed.graph
        follows = graph.descendants(self._ends) - set(self._ends)

        def change(part: t.Term) -> t.Term | None:
            world, node = (part.world, part.body) if isinstance(part, t.In) else ((), part)
            if not isinstance(node, t.Var) or node.name not in graph.nodes:
                return part if isinstance(part, t.Measure | t.Reduce) else None
            values = {assignment.node: assignment.value for assignment in world}
            if node.name in values and _is_fixed(values[node.name]):
                return values[node.name]
            formula = graph.nodes[node.name].formula
            if formula and node.name in follows and node.name not in values:
                return rewritten(at_nodes(formula, world), change)
            return part if node.name in graph.descendants(values.keys() & graph.nodes.keys()) else node

        return rewritten(at_nodes(term), change)

    def _as_placebo(self, target: t.Term) -> t.Term:
        """At one value of `since`, the effect is the outcome less its untreated value, which before 0 is a placebo."""
        build, cause = self.question.build, self.assumption.cause
        is_one_period = any(
            isinstance(event, t.Op) and event.name == "eq" and any(map(is_since, event.args))
            for event in self._evidence
        )
        if not (is_one_period and isinstance(target, t.Op) and target.name == "sub"):
            return target
        actual = rewritten(target.args[0], lambda part: part.body if isinstance(part, t.In) else None)
        untreated, treated = (self._simplified(build.setting(actual, cause, arm)) for arm in arms(self._treated, build))
        return build.op("sub", actual, untreated) if target.args == (treated, untreated) else target

    def _check_only_design(self) -> None:
        build, name, graph = self.question.build, self.assumption, self.question.judge.observed.graph
        other = replace(name, kind=next(kind for kind in BEFORE_AND_AFTER if kind != name.kind))
        of_query = self.question.assumptions[: len(self.question.assumptions) - len(graph.assumptions)]
        if other in (of_query if name in of_query else graph.assumptions):
            hint = "state one for the model, and the other for a query, with `assuming`"
            raise error("assumptions", build.span, f"{name} and {other} are two designs for one effect", hint)


def _check_model(name: Assumption, build: TermBuilder) -> None:
    """Errors for a model that the assumption cannot hold of."""
    graph, domain = build.study.graph, build.study.domains[name.effect]
    if name.effect not in graph.descendants([name.cause]):
        hint = f"draw the arrow: node {show_name(name.effect)} <- {show_name(name.cause)}"
        raise error("assumptions", build.span, f"{name} is about an effect that the graph rules out", hint)
    if (domain.nominal and len(domain.levels) != 2) or domain.date:
        raise error("type", build.span, f"{name} needs an outcome that is a number, or has two levels")
    if graph.is_dynamic:
        hint = "leave them out: the effect in each period already includes that of the treatment so far"
        raise error("assumptions", build.span, f"{name} cannot be combined with lags or events", hint)
    data = graph.data
    if (
        data
        and data.time
        and not (data.panel or (name.kind == "parallel" and (data.cluster or group_nodes(graph, name.cause))))
    ):
        hint = "add `panel COLUMN`; or for one series, drop the assumption and make the control columns parents"
        raise error("no-panel", build.span, f"{name} compares units, and the data statement names none", hint)


def _is_fixed(value: t.Term) -> bool:
    return not (t.names_in(value) or isinstance(value, t.Distribution))


def _fault_of_form(
    measure: t.Measure, treated: t.Term, evidence: tuple[t.Term, ...], build: TermBuilder
) -> Judgement | None:
    (treatment,) = t.names_in(treated)
    if not any(_selects_treated(event, treatment, arms(treated, build)[0]) for event in evidence):
        reason = "before and after tells only of the units that are treated"
        hint = f"ask for att, or add the evidence {show(treated)} or since({show_name(treatment)}) = 0"
        return refusal(reason, hint, culprit=[treatment])
    if measure.kind not in ("E", "P") or row_events(measure):
        what = "one row" if row_events(measure) else f"a {measure.kind}"
        return refusal(f"before and after gives means over rows, and not {what}", "ask for E(...)", culprit=[treatment])
    if any(isinstance(part, t.At | t.Lag) for part in t.walk(measure)):
        return refusal("before and after reads each row at its own time", "give the time as evidence")
    has_sweep = any(isinstance(part, t.Reduce) for part in t.walk(measure))
    if has_sweep or any(isinstance(part, ESTIMATED) for arg in measure.args for part in t.walk(arg)):
        return refusal("before and after cannot average another estimate", "move it outside, as in E(...) / E(...)")
    return None


def _selects_treated(event: t.Term, treatment: str, untreated: t.Level) -> bool:
    """Whether the event cannot hold in a unit that is never treated."""
    if isinstance(event, t.Op) and event.name in ("and", "or", "if"):
        parts = [_selects_treated(part, treatment, untreated) for part in event.args]
        return any(parts) if event.name == "and" else parts[0] if event.name == "if" else all(parts)
    if any(t.names_in(part) == (treatment,) for part in _since_in(event)):
        return not any(isinstance(part, t.Op) and part.name in ("and", "or", "if") for part in t.walk(event))

    def folded(term: t.Term) -> t.Term:
        if isinstance(term, t.Var) and term.name == treatment:
            return t.Const(untreated, span=term.span)
        return fold(t.mapped(term, folded)) if isinstance(term, t.Op) else term

    return folded(event) == t.Const(0.0, span=event.span)


def _is_linear(term: t.Term, affected: set[str], has_two_levels: bool, treated: t.Level) -> bool:
    """Whether the term is linear in the outcome's brackets, with slopes that the treatment cannot affect.

    Every function of an outcome with two levels is.
    """

    def reads_bracket(part: t.Term) -> bool:
        values = (inner.world[0].value for inner in t.walk(part) if isinstance(inner, t.In))
        return any(value != t.Const(treated, span=term.span) for value in values)

    def is_slope(part: t.Term) -> bool:
        return affected.isdisjoint(t.names_in(part))

    def is_linear(part: t.Term) -> bool:
        if not reads_bracket(part) or isinstance(part, t.In):
            return True
        brackets = {inner for inner in t.walk(part) if isinstance(inner, t.In)}
        alone = rewritten(part, lambda inner: one if inner in brackets else None)
        if has_two_levels and len(brackets) == 1 and is_slope(alone):
            return True
        match part:
            case t.Op("add" | "sub" | "neg", args):
                return all(map(is_linear, args))
            case t.Op("mul", (left, right)):
                return (is_slope(left) and is_linear(right)) or (is_slope(right) and is_linear(left))
            case t.Op("div", (left, right)):
                return is_slope(right) and is_linear(left)
            case t.Op("if", (condition, *branches)):
                return is_slope(condition) and all(map(is_linear, branches))
        return False

    one = t.Const(1.0, span=term.span)
    return is_linear(term)
