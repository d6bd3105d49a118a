"""Implicit conversions, made explicit once the nodes' domains are known.

A date is held as a number and written as text. A column with value labels is held as text and may be used as its
codes. This pass rewrites each term so that both sides of an operator are of one kind, and nothing later has to know.
What it cannot convert it leaves for the checker to report.
"""

from dataclasses import dataclass, replace
from functools import cache, partial, reduce

from dcgl.diagnostics import Log, Source, Span
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, MIRRORED, fold
from dcgl.model.dates import Date, as_date
from dcgl.model.domains import NUMBER, UNKNOWN, Domain
from dcgl.model.graph import Assertion, Graph, Policy, Query
from dcgl.model.one_time import with_times_as_evidence
from dcgl.model.sweeps import GRID_TAIL
from dcgl.model.typecheck import Checker


def coerced_graph(graph: Graph, columns: dict[str, Domain]) -> Graph:
    """The graph with its formulas converted, given the domains of the nodes that have columns."""
    if not any(domain.date or domain.ordered for domain in columns.values()):
        return graph
    checker = Checker(graph, {}, Log())
    nodes = {}
    for name, node in graph.nodes.items():
        nodes[name] = node if node.policy else t.mapped(node, Coercion(checker).term, ("formula", "distribution"))
        checker.add_node(nodes[name], columns)
    for name, policy in graph.policies.items():
        nodes[name] = replace(nodes[name], policy=Coercion(checker).policy(policy))
    return replace(graph, nodes=nodes)


def checked_query(query: Query, checker: Checker) -> Query:
    """The query converted, and then checked."""
    term = query.term
    if not checker.graph.is_dynamic:
        term = t.Invalid(span=term.span)
        with checker.log.catching():
            term = with_times_as_evidence(query.term, checker.graph)
    sweeps, term = Coercion(checker).swept(query.sweeps, term)
    query = replace(query, sweeps=sweeps, term=term)
    checker.query(query)
    return query


def checked_assertion(assertion: Assertion, checker: Checker) -> Assertion:
    """The assertion with its queries converted, and then checked."""
    assertion = replace(assertion, queries=tuple(checked_query(query, checker) for query in assertion.queries))
    with checker.log.catching():
        checker.event(assertion.condition)
    return assertion


@dataclass(frozen=True)
class Coercion:
    """Rewrites terms so that dates, labels and codes are of the kind that their place needs."""

    checker: Checker
    """Gives the domains of terms. Nothing is written to its log."""

    def swept(self, sweeps: tuple[t.Sweep, ...], body: t.Term) -> tuple[tuple[t.Sweep, ...], t.Term]:
        """Some sweeps and the term inside them, converted."""
        sweeps = tuple(self._sweep(sweep, body) for sweep in sweeps)
        is_typed = any(domain.date or domain.ordered for domain in self.checker.domains.values())
        if is_typed or any(isinstance(part, t.Reduce) for part in t.walk(body)):
            body = Coercion(replace(self.checker, log=Log()).over(sweeps)).term(body)
        return sweeps, body

    def term(self, term: t.Term) -> t.Term:
        """The term converted, from its leaves up."""
        if isinstance(term, t.Reduce):
            sweeps, body = self.swept(term.sweeps, term.body)
            return replace(term, sweeps=sweeps, body=body)
        match term := t.mapped(term, self.term):
            case t.Op("eq" | "ne" | "in", args):
                return self._by_period(replace(term, args=self._equality_sides(args)))
            case t.Op("if", (condition, *branches)):
                domain = next((domain for domain in map(self._domain, branches) if domain.date), UNKNOWN)
                converted = (self._converted_to(domain, branch) for branch in branches)
                return replace(term, args=(self._number(condition), *converted))
            case t.Op(name, args) if name in COMPARISONS:
                return self._by_period(replace(term, args=self._inequality_sides(args)))
            case t.Assignment(node, value):
                return replace(term, value=self._converted_to(self.checker.domains.get(node, UNKNOWN), value))
            case t.Lookup(args, keys) if any(domain.date or domain.codes for domain in map(self._domain, args)):
                domains = [self._domain(arg) for arg in args]
                rows = tuple(tuple(map(_converted_constant, domains, row)) for row in keys.rows)
                return replace(term, keys=t.Keys(rows))
            case t.Measure("sample"):
                return t.mapped(term, self._number, ("evidence",))
            case t.Op() | t.Measure() | t.Distribution() | t.Vector() | t.Attribution():
                return t.mapped(term, self._number)
        return term

    def policy(self, policy: Policy) -> Policy:
        """The policy with its value and its control converted."""
        control = policy.control and _converted_constant(self.checker.domains[policy.treatment], policy.control)
        return replace(policy, value=self._number(self.term(policy.value)), control=control)

    def _domain(self, term: t.Term) -> Domain:
        if isinstance(term, t.Measure | t.Attribution):
            return NUMBER
        return replace(self.checker, log=Log()).domain(term)

    def _sweep(self, sweep: t.Sweep, body: t.Term) -> t.Sweep:
        """A sweep over dates as a list of them. Texts are dates unless a node has one of them as a level."""
        match sweep.values:
            case t.LevelsOf(node) if recorded := self.checker.domains[node].recorded:
                values = tuple(t.Const(value, span=sweep.span) for value in recorded)
                return replace(sweep, values=t.Vector(values, span=sweep.values.span))
            case t.LevelsOf(node) if self.checker.domains[node].days:
                dates = [Date(day) for day in self.checker.domains[node].days]
            case t.GridOf(node, size) if days := self.checker.domains[node].days:
                places = (GRID_TAIL + (1 - 2 * GRID_TAIL) * step / (size - 1) for step in range(size))
                dates = list(dict.fromkeys(Date(days[round(place * (len(days) - 1))]) for place in places))
            case t.Vector(items) if isinstance(first := getattr(items[0], "value", None), str) and as_date(first):
                texts = [str(getattr(item, "value", "")) for item in items]
                dates = [date for date in map(as_date, texts) if date is not None]
                nodes = {part.name if isinstance(part, t.Var) else getattr(part, "node", "") for part in t.walk(body)}
                domains = [domain for name, domain in self.checker.domains.items() if name in nodes]
                if len(dates) < len(texts) or any(first in domain.levels for domain in domains):
                    return sweep
            case _:
                return sweep
        span = sweep.values.span
        return replace(sweep, values=t.Vector(tuple(t.Const(date, span=span) for date in dates), span=span))

    def _number(self, term: t.Term) -> t.Term:
        """A labelled value as its code."""
        domain = self._domain(term)
        if domain.codes == (0.0, 1.0):
            return t.Op("eq", (term, t.Const(domain.levels[1], span=term.span)), span=term.span)
        return _recoded(term, domain.levels, domain.codes) if domain.codes else term

    def _equality_sides(self, args: tuple[t.Term, ...]) -> tuple[t.Term, ...]:
        """The sides of an equality. A constant takes the other side's kind; beside a number, a label is its code."""
        domains = [self._domain(arg) for arg in args]
        varying = [domain for arg, domain in zip(args, domains, strict=True) if not isinstance(arg, t.Const | t.Swept)]
        if any(domain.kind != "text" and not domain.date for domain in varying):
            return tuple(map(self._number, args))
        typed = next((domain for domain in domains if domain.date or domain.codes), UNKNOWN)
        return tuple(self._converted_to(typed, arg) for arg in args)

    def _inequality_sides(self, args: tuple[t.Term, ...]) -> tuple[t.Term, ...]:
        """The sides of `<`. Levels that have an order compare by their place in it."""
        domains = [self._domain(arg) for arg in args]
        ordered = next((domain for domain in domains if domain.ordered), None)
        if ordered and all(domain.kind == "text" for domain in domains):
            places = tuple(map(float, range(len(ordered.levels))))
            return tuple(_recoded(arg, ordered.levels, places) for arg in args)
        date = next((domain for domain in domains if domain.date), UNKNOWN)
        return tuple(self._converted_to(date, self._number(arg)) for arg in args)

    def _by_period(self, comparison: t.Op) -> t.Term:
        """A comparison with a written date, made as it is meant where the other side's values are finer.

        A day, a month or a quarter stands for all of itself, and a time with no date for that time on any day.
        """
        name, (subject, *others) = comparison.name, comparison.args
        if name != "in" and isinstance(subject, t.Const):
            name, subject, others = MIRRORED[name], others[0], [subject]
        dates = [other.value for other in others if isinstance(other, t.Const) and isinstance(other.value, Date)]
        if len(dates) < len(others) or not (domain := self._domain(subject)).date:
            return comparison

        def op(name: str, *args: t.Term | float) -> t.Op:
            terms = (arg if isinstance(arg, t.Term) else t.Const(arg, span=comparison.span) for arg in args)
            return t.Op(name, tuple(terms), span=comparison.span)

        def is_coarser(date: Date) -> bool:
            if date.end is None:
                return False
            if domain.days:
                return any(date < day < date.end for day in domain.days)
            return domain.kind == "continuous" or date.end > date + 1

        is_dated = any(day >= 1 for day in domain.days) or (not domain.days and name not in ("eq", "ne", "in"))
        if is_dated and all(date.is_clock for date in dates):
            days = op("sub", subject, Date(0))
            seconds = op("round", op("mul", op("sub", days, op("floor", days)), 86_400.0))
            return op(name, seconds, *(float(round(date * 86_400)) for date in dates))
        if name in ("lt", "ge") or not any(map(is_coarser, dates)):
            return comparison
        if name in ("le", "gt"):
            return op("lt" if name == "le" else "ge", subject, Date(dates[0].end or 0))
        periods = [
            op("and", op("ge", subject, date), op("lt", subject, Date(date.end)))
            if date.end
            else op("eq", subject, date)
            for date in dates
        ]
        within = reduce(partial(op, "or"), periods)
        return op("not", within) if name == "ne" else within

    def _converted_to(self, domain: Domain, term: t.Term) -> t.Term:
        """A term that is assigned to or compared with a value of this domain, converted to its dates or labels."""
        if not (domain.date or domain.codes):
            return term
        match term:
            case t.Const():
                return _converted_constant(domain, term)
            case t.Op("if", (condition, *branches)):
                return replace(term, args=(condition, *(self._converted_to(domain, branch) for branch in branches)))
            case t.Lookup(_, keys, values) if not isinstance(keys, t.Recoding):
                return replace(term, values=tuple(self._converted_to(domain, value) for value in values))
            case t.Distribution("Bernoulli", ((_, chance),)) if domain.codes == (0.0, 1.0):
                against = fold(t.Op("sub", (t.Const(1.0, span=term.span), chance), span=term.span))
                chances = t.Vector((against, chance), span=term.span)
                return t.Distribution("Categorical", (("probs", chances),), domain.levels, span=term.span)
            case t.Distribution(levels=levels):
                constants = (_converted_constant(domain, t.Const(level, span=term.span)) for level in levels)
                return replace(term, levels=tuple(constant.value for constant in constants))
        is_number = self._domain(term).kind not in ("text", "unknown")
        return _recoded(term, domain.codes, domain.levels) if domain.codes and is_number else term


def _converted_constant(domain: Domain, constant: t.Const) -> t.Const:
    """A constant as the date that it spells, or a code as its label, if the domain has those. Else unchanged."""
    if domain.date and not isinstance(constant.value, Date) and (date := as_date(constant.value)) is not None:
        return replace(constant, value=date)
    if constant.value in domain.codes:
        return replace(constant, value=domain.levels[domain.codes.index(constant.value)])
    return constant


def _recoded(term: t.Term, old: tuple[t.Level, ...], new: tuple[t.Level, ...]) -> t.Term:
    """A term that has the value `new[i]` wherever this one has `old[i]`."""
    if isinstance(term, t.Const) and term.value in old:
        return replace(term, value=new[old.index(term.value)])
    return t.Lookup((term,), _keys(old), tuple(t.Const(value, span=term.span) for value in new), span=term.span)


@cache
def _keys(levels: tuple[t.Level, ...]) -> t.Recoding:
    """One object for the same levels, since keys are compared by identity."""
    nowhere = Span(Source("", ""))
    return t.Recoding(tuple((t.Const(level, span=nowhere),) for level in levels))
