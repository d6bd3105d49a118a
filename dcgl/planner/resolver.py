"""From a query to its estimand: identified if it can be, else under its assumptions, else bounded, else refused."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from dcgl.data.study import Study
from dcgl.diagnostics import Log, Span, error
from dcgl.identify.events import RowNodes
from dcgl.identify.judge import Judge
from dcgl.identify.verdict import Judgement, refusal, weakest
from dcgl.model import terms as t
from dcgl.model.censoring import censored_above
from dcgl.model.graph import Assumption, Query
from dcgl.model.printer import show
from dcgl.planner.assumptions import restated
from dcgl.planner.attribution import judge_attribution
from dcgl.planner.bounds import Bounding, by_complement, by_summands
from dcgl.planner.designs.censoring import within_follow_up
from dcgl.planner.designs.limits import with_shared_bandwidths
from dcgl.planner.designs.question import Question
from dcgl.planner.designs.registry import DESIGNS
from dcgl.planner.estimand import Estimand, Range, Slope, TestableImplication, rewritten
from dcgl.planner.orientations import over_orientations
from dcgl.planner.planner import Planner
from dcgl.planner.policies import beside_policy, policy_judgement, warn_of_absent_columns
from dcgl.planner.ranges import combined, point
from dcgl.planner.sizes import check_sizes
from dcgl.planner.sweeps import Rows, row_events, rows_of
from dcgl.planner.term_builder import TermBuilder, signed_parts

_SPECIFIED = Judgement("specified")


def resolve(query: Query, planner: Planner, log: Log) -> Estimand:
    """The query's estimand, with its verdict. It raises if the query is over a limit of size."""
    rows = rows_in(query, planner.study, log)
    check_sizes(query, planner.study, rows)
    policies = [judge_policy(name, planner) for name in planner.study.graph.policies_in(query.term)]
    if refused := [judgement for judgement in policies if judgement.verdict == "refused"]:
        return Estimand(refused[0])
    if planner.study.graph.undirected:
        return over_orientations(query, planner, lambda oriented: _resolved(query, oriented, rows))
    estimand = _resolved(query, planner, rows)
    judgement = weakest([estimand.judgement, *(replace(policy, reasons=()) for policy in policies)])
    return replace(estimand, judgement=judgement) if policies else estimand


def judge_policy(name: str, planner: Planner) -> Judgement:
    """Whether a policy's rule can be learned."""
    return policy_judgement(name, planner, Resolver(planner.judge(), {}, planner.study.graph.assumptions).term)


def _resolved(query: Query, planner: Planner, rows: dict[str, Rows]) -> Estimand:
    assumptions = (*query.assumptions, *planner.study.graph.assumptions)
    resolver = Resolver(planner.judge(query.settings), rows, assumptions, sweeps=_sweeps_in(query), whole=query.term)
    estimand = with_shared_bandwidths(resolver.term(query.term))
    trusts_model = any(assumption.kind == "model" for assumption in assumptions)
    # Only the estimate can tell whether a part of the population is followed as far as a measure reads.
    may_extrapolate = any(assumption.kind == "model" for assumption in query.assumptions) and censored_above(
        planner.study.graph, t.names_in(query.term, ())
    )
    if (estimand.term is None and estimand.judgement.gap and trusts_model) or may_extrapolate:
        return _under_model(query, planner, rows)
    return replace(estimand, range=None) if query.is_sample else estimand


def rows_in(query: Query, study: Study, log: Log) -> dict[str, Rows]:
    """What each of the query's row variables runs over."""
    sweeps = _sweeps_in(query)
    rows = {sweep.name: rows_of(sweep.values, study, log) for sweep in sweeps if isinstance(sweep.values, t.RowsOf)}
    for part in query.parts:
        if isinstance(part, t.Field) and (table := rows[part.row].table) and part.node not in table.values:
            hint = (
                f"for the policy's choice in each row, ask for P({part.node} = LEVEL | {part.row}), or "
                f"sample({part.node} | {part.row}) with draws = 1; to apply it, write do(TREATMENT = {part.node})"
            )
            message = f"these rows have no column for {part.node}"
            raise error("unknown-column", part.span, message, hint if part.node in study.graph.policies else None)
        if isinstance(part, t.Swept) and part.is_row:
            _check_experiments(rows[part.name], study, part.span)
    for sweep, policy in product(sweeps, study.graph.policies_in(query.term)):
        if isinstance(sweep.values, t.RowsOf) and not sweep.values.nodes and (table := rows[sweep.name].table):
            warn_of_absent_columns(policy, table.values.keys(), study.graph, sweep.span, log)
    return rows


def _sweeps_in(query: Query) -> tuple[t.Sweep, ...]:
    return tuple(part for part in query.parts if isinstance(part, t.Sweep))


def _check_experiments(rows: Rows, study: Study, span: Span) -> None:
    """A value that was set says nothing of its causes. As evidence it is harmless only if the row gives them all."""
    graph = study.graph
    for name, pattern in product(rows.table.set_in if rows.table else (), rows.patterns):
        causes = graph.inputs if graph.nodes[name].is_input else graph.sources(graph.nodes[name].parents)
        if name in pattern and (not set(causes) <= set(pattern) or any(name in group for group in graph.confounders)):
            message = f"{name} was set in some of these rows, so it is no evidence unless they give all of its causes"
            hint = f"leave it out of rows(...), and assign it: do({name} = r.{name})"
            raise error("set-evidence", span, message, hint)


def cases(measure: t.Measure, rows: dict[str, Rows]) -> Iterator[RowNodes]:
    """Each set of nodes that the measure's rows can give."""
    names = row_events(measure)
    return (dict(zip(names, patterns, strict=True)) for patterns in product(*(rows[name].patterns for name in names)))


def measures(terms: list[t.Term], rows: dict[str, Rows]) -> Iterator[tuple[t.Measure, RowNodes]]:
    """Each distinct measure in the terms, with each set of nodes that its rows can give."""
    distinct = dict.fromkeys(part for term in terms for part in t.walk(term) if isinstance(part, t.Measure))
    return ((measure, case) for measure in distinct for case in cases(measure, rows))


def _under_model(query: Query, planner: Planner, rows: dict[str, Rows]) -> Estimand:
    graph = planner.study.graph
    if any(not graph.nodes[name].is_input for name in graph.sources(graph.ancestors(planner.study.selected))):
        return Estimand(refusal("the mechanisms cannot be fitted from rows that `where` selects by their outcomes"))
    estimand = Resolver(planner.with_latents.judge(query.settings), rows, (), sweeps=_sweeps_in(query)).term(query.term)
    if estimand.term is None:
        return estimand
    assumption = "model: the fitted mechanisms and latents are true"
    trust = Judgement("assumed", ("from the fitted mechanisms and latents",), (assumption,))
    judgement = replace(weakest([trust, estimand.judgement]), reasons=trust.reasons)
    return Estimand(judgement, estimand.term, fits_latents=True)


@dataclass(frozen=True)
class Resolver:
    """Finds the estimand of a term, from those of its parts."""

    judge: Judge
    rows: dict[str, Rows]
    assumptions: tuple[Assumption, ...]
    splits_worlds: bool = True
    """Whether bounds may be built from each world's own probabilities. Those are not split again."""
    sweeps: tuple[t.Sweep, ...] = ()
    whole: t.Term | None = None
    """The term of the query."""
    is_followed: bool = False
    """Whether the terms are known not to read a censored node past its last follow-up."""

    def term(self, term: t.Term) -> Estimand:
        """The estimand of any term. A measure goes on through `_measure`, `_by_design` and `_flat_measure`."""
        match term:
            case t.Measure():
                return self._measure(term)
            case t.Attribution() if self.judge.study.graph.is_dynamic:
                return Estimand(refusal("an attribution is about one row, and this model is about histories"))
            case t.Attribution() if censored := censored_above(self.judge.study.graph, t.names_in(term, ())):
                return Estimand(
                    refusal(f"{censored[0]} is censored, and an attribution needs its values", culprit=censored)
                )
            case t.Attribution():
                refused = beside_policy(term, self.judge.study.graph, "an attribution")
                return _exactly(term, refused or judge_attribution(term, self.judge, self.rows))
            case t.Param(name):
                return _exactly(term, self.judge.param(name))
            case Slope(cause, effect, instruments, covariates, others):
                names = (cause, effect, *instruments, *covariates, *others)
                nodes = [self.judge.observed.graph.nodes[name] for name in names]
                return _exactly(term, self.judge.learned(nodes))
            case t.DesignTerm():
                return _exactly(term, Judgement("identified"))
            case t.Op() | t.Lookup() | t.Reduce():
                return self._composite(term)
        return _exactly(term, _SPECIFIED)

    def _composite(self, term: t.Op | t.Lookup | t.Reduce) -> Estimand:
        """Arithmetic or a reduction has the weakest verdict of its parts, and its bounds by interval arithmetic."""
        parts = {part: self.term(part) for part in t.children(term)}
        judgement = weakest(estimand.judgement for estimand in parts.values())
        swept = [sweep.values for sweep in term.sweeps] if isinstance(term, t.Reduce) else []
        if any(isinstance(values, t.RowsOf) and not values.path for values in swept):
            judgement = weakest([judgement, Judgement("identified")])
        implications = tuple(implication for estimand in parts.values() for implication in estimand.implications)
        value = None
        if all(estimand.term for estimand in parts.values()):
            value = rewritten(term, lambda part: None if part is term else parts[part].term if part in parts else None)
        ranges = [part_range for part in t.children(term) if (part_range := parts[part].range)]
        bounds = None
        if len(ranges) == len(t.children(term)):
            if value and all(ends.is_point for ends in ranges):
                bounds = point(value)
            elif isinstance(term, t.Op):
                bounds = combined(term.name, ranges, term.span)
            elif isinstance(term, t.Reduce) and not term.kind.startswith("arg"):
                bounds = Range(replace(term, body=ranges[-1].low), replace(term, body=ranges[-1].high))
        if value is None and bounds is None and judgement.verdict != "refused":
            reason = f"{judgement.reason}; and bounds cannot be carried through `{show(term)}`"
            return Estimand(refusal(reason, judgement.hint, judgement.gap))
        if judgement.verdict == "refused":
            return Estimand(judgement)
        return Estimand(judgement, value, bounds, implications)

    def _measure(self, measure: t.Measure) -> Estimand:
        """Resolves the measures inside this one, each of which must have a value, and then the measure itself."""
        nested = (node for part in t.children(measure) for node in t.walk(part, (t.Measure, t.Reduce)))
        inner = {
            part: self.term(part) for part in nested if isinstance(part, t.Measure | t.Reduce | Slope | t.DesignTerm)
        }
        if lacking := [part for part, estimand in inner.items() if estimand.term is None]:
            why = inner[lacking[0]].judgement
            needs = f"it needs a value for `{show(lacking[0])}`, which has only bounds"
            reasons = (needs, *why.reasons[:1]) if why.verdict == "bounded" else why.reasons[:1]
            return Estimand(replace(why, verdict="refused", reasons=reasons))
        restored = rewritten(measure, lambda part: inner[part].term if part is not measure and part in inner else None)
        assert isinstance(restored, t.Measure)
        outer = self._within_follow_up(restored)
        judgement = weakest([outer.judgement, *(estimand.judgement for estimand in inner.values())])
        certain = all(estimand.range and estimand.range.is_point for estimand in inner.values())
        implications = outer.implications + tuple(test for estimand in inner.values() for test in estimand.implications)
        return Estimand(judgement, outer.term, outer.range if certain or not outer.term else None, implications)

    def _within_follow_up(self, measure: t.Measure) -> Estimand:
        if self.is_followed or not censored_above(self.judge.observed.graph, t.names_in(measure, ())):
            return self._by_design(measure)
        return within_follow_up(measure, self.judge, self.sweeps, replace(self, is_followed=True).term)

    def _by_design(self, measure: t.Measure) -> Estimand:
        """The estimand of the first design that takes the measure; or else the graph's, with any design's hint."""
        plain = replace(self, assumptions=())
        question = Question(measure, self.judge, self.assumptions, plain.term, self.whole or measure, self.sweeps)
        for design in DESIGNS:
            if estimand := design.estimand(question):
                refused = estimand.terms and beside_policy(measure, self.judge.study.graph, "a design's own estimator")
                return Estimand(refused) if refused else estimand
        estimand = self._flat_measure(measure)
        if estimand.term is None and (hints := [hint for design in DESIGNS if (hint := design.hint(question))]):
            hint = "; or ".join(filter(None, [*hints, estimand.judgement.hint]))
            return replace(estimand, judgement=replace(estimand.judgement, hint=hint))
        return estimand

    def _flat_measure(self, measure: t.Measure) -> Estimand:
        """The estimand of a measure whose inner measures are resolved: identified, else assumed, else bounded."""
        judgement = weakest(self.judge.measure(measure, case).judgement for case in cases(measure, self.rows))
        if judgement.gap in ("", "latent"):
            return _exactly(measure, judgement)
        build = TermBuilder(self.judge.observed, measure.span)
        plain = replace(self, assumptions=())
        averages = measure.kind in ("E", "P") and not row_events(measure)
        named = set(t.names_in(measure, ())) <= build.study.graph.nodes.keys()
        named &= not self.judge.study.graph.policies_in(measure)  # Bounds and assumptions need formulas in full.
        if averages and named and (estimand := plain._by_two_levels(measure, build)):
            return estimand

        bounding = Bounding(self.judge, self._term_of_bounds, self.splits_worlds)
        bounded = bounding.best(measure, judgement.verdict == "refused") if averages and named else None
        ends = bounded.range if bounded else None
        for assumption in self.assumptions if named else ():
            if assumption.kind != "model" and (estimand := self._assuming(measure, assumption, ends, build)):
                return estimand
        if judgement.verdict != "refused":
            return Estimand(judgement, measure, ends)
        if bounded is None:
            return Estimand(judgement)
        reasons = (*judgement.reasons, *bounded.judgement.reasons)
        judgement = replace(judgement, verdict="bounded", reasons=reasons, assumptions=bounded.judgement.assumptions)
        return replace(bounded, judgement=judgement)

    def _assuming(
        self, measure: t.Measure, assumption: Assumption, ends: Range | None, build: TermBuilder
    ) -> Estimand | None:
        """The estimand under one written assumption, with what that implies as tests. None if it does not settle it."""
        other = restated(measure, assumption, self.assumptions, build)
        plain = replace(self, assumptions=tuple(claim for claim in self.assumptions if claim.kind == "continuous"))
        if other is None or not _is_certain(estimand := plain.term(other.term)):
            return None
        tests = [replace(test, term=term) for test in other.implications if (term := plain.term(test.term).term)]
        # An assumption that takes the value outside its own bounds is at odds with the data.
        if ends and estimand.term:
            margins = build.op("sub", estimand.term, ends.low), build.op("sub", ends.high, estimand.term)
            tests += [TestableImplication(margin, str(assumption)) for margin in margins]
        assumed = Judgement("assumed", (other.reason,), tuple(map(str, other.assumptions)))
        return Estimand(weakest([assumed, replace(estimand.judgement, reasons=())]), estimand.term, ends, tuple(tests))

    def _by_two_levels(self, measure: t.Measure, build: TermBuilder) -> Estimand | None:
        """The measure, if it is identified because the node that it assigns has only two levels."""
        parts = [build.mean(part, measure.evidence) for _, part in signed_parts(build.target(measure))]
        if not any(isinstance(part, t.Measure) and by_complement(part, build) for part in parts):
            return None
        other = by_summands(measure, build) or by_complement(measure, build)
        if other is None or not _is_certain(estimand := self.term(other)):
            return None
        reason = Judgement("identified", ("with two levels, the overall mean less one group's part gives the other's",))
        return replace(estimand, judgement=weakest([estimand.judgement, reason]))

    def _term_of_bounds(self, term: t.Term, splits_worlds: bool) -> Estimand:
        return replace(self, assumptions=(), splits_worlds=splits_worlds).term(term)


def _exactly(term: t.Term, judgement: Judgement) -> Estimand:
    return Estimand(judgement) if judgement.verdict == "refused" else Estimand(judgement, term, point(term))


def _is_certain(estimand: Estimand) -> bool:
    return estimand.term is not None and estimand.range is not None and estimand.range.is_point
