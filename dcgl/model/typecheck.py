"""Checks that need to know each node's values: levels exist, text is not added up, events can happen."""

from dataclasses import dataclass, field, replace
from itertools import product
from math import prod

from dcgl.diagnostics import DcglError, Log, Span, error, listed
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, LOGICAL, ON_DATES
from dcgl.model.attributions import contributors
from dcgl.model.dates import PARTS, Date, readings
from dcgl.model.domains import (
    BINARY,
    NUMBER,
    TEXT,
    UNKNOWN,
    Domain,
    of_distribution,
    of_levels,
    of_operation,
    union,
)
from dcgl.model.graph import Graph, Node, Policy, Query, cycle_in
from dcgl.model.options import check_heads
from dcgl.model.printer import nearest_level, show, show_level

_WRITE_A_DATE = 'write a date in quotes, with the year first: "2024-01-31"'


def node_domains(graph: Graph, columns: dict[str, Domain], log: Log) -> dict[str, Domain]:
    """Each node's domain, from its column, its family or its formula. Checks the mechanisms on the way."""
    checker = Checker(graph, {}, log)
    for node in graph.nodes.values():
        checker.add_node(node, columns)
        check_heads(node.settings, {parent: checker.domains[parent] for parent in node.parents}, node.span, log)
    for policy in graph.policies.values():
        with log.catching():
            checker.policy(policy)
    check_heads({"heads": graph.options.heads}, checker.domains, Span(graph.source), log)
    return checker.domains


@dataclass
class Checker:
    """Infers each term's domain from those of its parts. An error is logged, and the term's domain is then unknown."""

    graph: Graph
    domains: dict[str, Domain]
    log: Log
    swept: dict[str, tuple[t.Const, ...] | Domain] = field(default_factory=dict)
    """The values of each sweep variable in scope, or their domain where they cannot be listed."""
    answers: dict[str, Domain] = field(default_factory=dict)
    """The domain of each query so far, for the assertions that name it."""

    def add_node(self, node: Node, columns: dict[str, Domain]) -> None:
        """Record the domain of a node whose parents have theirs. `columns` has those of the table's values."""
        if node.policy:
            treatment = self.graph.nodes[node.policy.treatment]
            domain = columns.get(treatment.name) or of_distribution(treatment.distribution)
            self.domains[node.name] = (
                domain if domain.levels or domain == UNKNOWN else replace(NUMBER, date=domain.date)
            )
            return
        mechanism = node.formula or node.distribution
        declared = self.domain(mechanism) if mechanism else UNKNOWN
        self.domains[node.name] = declared if node.is_written else columns.get(node.name) or declared

    def policy(self, policy: Policy) -> None:
        """Only a budget needs the default control to be one of the treatment's levels."""
        self._number(policy.value)
        self._check_mass(policy.value, exact=False)
        treatment = self.domains[policy.treatment]
        if policy.control:
            self._admits(policy.treatment, treatment, policy.control)
        elif policy.share is not None and treatment.closed and 0 not in treatment.levels:
            hint = f"name it, as in best(..., control = {show_level(treatment.levels[-1])})"
            message = f"`share` needs a control, and {policy.treatment} has no level 0"
            raise error("unknown-level", policy.value.span, message, hint)

    def query(self, query: Query) -> Domain:
        check_heads(query.settings, self.domains, query.span, self.log)
        domain = self.over(query.sweeps).domain(query.term)
        self.answers[query.name] = TEXT if domain.date else domain  # an answer spells its dates
        return domain

    def domain(self, term: t.Term) -> Domain:
        with self.log.catching():
            return self._domain(term)
        return UNKNOWN

    def _domain(self, term: t.Term) -> Domain:
        match term:
            case t.Const(value):
                return of_levels((value,), closed=False)
            case t.Lag(name, node):
                return self.domains.get(name) or self.domains.get(node, UNKNOWN)
            case t.Var(name):
                return self.domains.get(name, UNKNOWN)
            case t.At(body):
                return self._domain(body)
            case t.Field(_, node):
                domain = self.domains[node]
                return replace(domain, kind="discrete") if domain.kind in ("continuous", "mixed") else domain
            case t.Swept(name, is_row):
                if is_row:
                    hint = f"for a value, write {show(term)}.NODE"
                    raise error("type", term.span, "a row is an event, not a value", hint)
                values = self.swept.get(name, NUMBER)
                return values if isinstance(values, Domain) else union([self._domain(value) for value in values])
            case t.Answered(name):
                return self.answers.get(name, UNKNOWN)
            case t.Op():
                return self._operation(term)
            case t.Lookup():
                return self._lookup(term)
            case t.Distribution(_, written):
                for _, parameter in written:
                    for item in t.entries(parameter):
                        self._number(item)
                return of_distribution(term)
            case t.In(world, body):
                return self._within(world, term.span).domain(body)
            case t.Measure():
                self._measure(term)
            case t.Attribution():
                self._attribution(term)
            case t.Reduce(kind, body, sweeps):
                inner = self.over(sweeps)
                inner._number(body)
                if kind.startswith("arg") and not isinstance(sweeps[0].values, t.RowsOf):
                    return inner.domain(t.Swept(sweeps[0].name, span=term.span))
            case t.Invalid():
                return UNKNOWN
        return NUMBER

    def over(self, sweeps: tuple[t.Sweep, ...]) -> "Checker":
        """The checker for what stands inside these sweeps."""
        swept = dict(self.swept)
        for sweep in sweeps:
            swept[sweep.name] = UNKNOWN
            with self.log.catching():
                swept[sweep.name] = self._values(sweep.values)
        return replace(self, swept=swept)

    def _values(self, values: t.Term) -> tuple[t.Const, ...] | Domain:
        match values:
            case t.Vector(items):
                constants = tuple(item for item in items if isinstance(item, t.Const))
                if len({isinstance(item.value, str) for item in constants}) > 1:
                    raise error("type", values.span, "a sweep's values must be all text or all numbers")
                return constants
            case t.LevelsOf(node) if self.domains[node].kind != "unknown":
                if not self.domains[node].levels:
                    hint = f"use grid({node}, 20), or declare it Categorical"
                    raise error("type", values.span, f"{node} has no short list of levels", hint)
                return tuple(t.Const(level, span=values.span) for level in self.domains[node].levels)
            case t.AncestorsOf(nodes):
                return tuple(t.Const(name, span=values.span) for name in contributors(self.graph, nodes))
            case t.GridOf(node):
                if self.domains[node].closed:
                    raise error("type", values.span, f"{node} has nothing between its levels", f"use levels({node})")
                return replace(NUMBER, date=self.domains[node].date)
        return UNKNOWN

    def _number(self, term: t.Term, or_date: bool = False) -> Domain:
        domain = self.domain(term)
        if domain.date and not or_date:
            first = show_level(Date(domain.days[0] // 1)) if domain.days else '"2024-01-01"'
            hint = f"take a part, as in month({show(term)}), or the days between two, as in {show(term, 5)} - {first}"
            raise error("type", term.span, f"a number is needed here, and {show(term)} is a date", hint)
        if domain.kind == "text":
            message = f"a number is needed here, and {show(term)} is text"
            if isinstance(term, t.Const) or not domain.levels:
                raise error("type", term.span, message, _WRITE_A_DATE if readings(term.span.text[1:-1]) else None)
            hint = f"compare it with a level, as in {show(term, 5)} = {show_level(domain.levels[-1])}"
            raise error("type", term.span, message, hint)
        return domain

    def event(self, term: t.Term) -> None:
        if isinstance(term, t.Swept) and term.is_row:
            return
        if not self._number(term).may_be_event:
            message = f"an event is needed here, and {show(term)} is not only true or false"
            raise error("type", term.span, message, f"compare it with something, as in {show(term, 5)} > 0")

    def _operation(self, term: t.Op) -> Domain:
        name, args = term.name, term.args
        if name in ("eq", "ne", "in"):
            for other in args[1:]:
                self._comparable(args[0], other)
                self._comparable(other, args[0])
            return BINARY
        if name == "since":
            if len(self.domain(args[0]).levels) != 2:
                self.event(args[0])
            return NUMBER
        if name in LOGICAL:
            for arg in args:
                self.event(arg)
            return BINARY
        if name == "if":
            self.event(args[0])
            return self._alternatives(args[1:])
        if name in COMPARISONS and any(isinstance(arg, t.Invalid) for arg in args):
            return BINARY
        if name in COMPARISONS and {"text", "unknown"} == {self.domain(arg).kind for arg in args}:
            return BINARY  # the table may give the levels an order
        domains = [self._number(arg, or_date=name in ON_DATES) for arg in args]
        _check_dates(term, domains)
        return BINARY if name in COMPARISONS else of_operation(name, args, domains)

    def _alternatives(self, terms: tuple[t.Term, ...]) -> Domain:
        domains = [self.domain(term) for term in terms]
        known = [(term, domain) for term, domain in zip(terms, domains, strict=True) if domain.kind != "unknown"]
        for term, domain in known:
            if _type_name(domain) != _type_name(known[0][1]):
                raise error("type", term.span, "the alternatives must be all text, all numbers or all dates")
        return union(domains)

    def _comparable(self, subject: t.Term, other: t.Term) -> None:
        if t.names_in(subject) or not t.names_in(other):
            self._admits(show(subject.body if isinstance(subject, t.In) else subject), self.domain(subject), other)

    def _admits(self, subject: str, domain: Domain, value: t.Term) -> Domain:
        """Check that a value may be compared with, or assigned to, something of this domain."""
        given = self.domain(value)
        if domain.closed and domain.date == given.date:
            for constant in self._constants(value):
                if constant.value not in domain.levels:
                    raise _unknown_level(subject, domain, constant)
        if "unknown" not in (domain.kind, given.kind) and _type_name(domain) != _type_name(given):
            message = f"{subject} is {_type_name(domain)}, and {show(value)} is {_type_name(given)}"
            raise error("type", value.span, message, _WRITE_A_DATE if domain.date else None)
        return given

    def _constants(self, term: t.Term) -> list[t.Const]:
        """The values in plain sight that the term may take."""
        match term:
            case t.Const():
                return [term]
            case t.Swept(name) if isinstance(values := self.swept.get(name), tuple):
                return list(values)
            case t.Op("if", (_, *branches)) | t.Lookup(_, _, [*branches]):
                return [constant for branch in branches for constant in self._constants(branch)]
            case t.Distribution(levels=levels):
                return [t.Const(level, span=term.span) for level in levels]
        return []

    def _within(self, world: t.World, span: Span) -> "Checker":
        """The checker for what stands in a world, where an assigned node takes the values that it is given."""
        domains = dict(self.domains)
        for assignment in world:
            with self.log.catching():
                declared = self.domains[assignment.node]
                given = self._admits(assignment.node, declared, assignment.value)
                if declared.closed and given.kind == "continuous":
                    message = f"{assignment.node} takes only {listed(map(show_level, declared.levels))}"
                    raise error("type", assignment.span, message)
                domains[assignment.node] = declared if declared.closed else given
        self.check_acyclic(world, span)
        return replace(self, domains=domains)

    def check_acyclic(self, world: t.World, span: Span) -> None:
        """An assigned node follows the nodes that it reads, and its own parents if it reads its natural value."""
        reads = {given.node: t.names_in(given.value, (t.Measure, t.In, t.At)) for given in world}
        if all(set(names) <= {node} for node, names in reads.items()):
            return
        parents = {name: node.parents for name, node in self.graph.nodes.items()}
        for node, names in reads.items():
            parents[node] = (*(name for name in names if name != node), *(parents[node] if node in names else ()))
        if cycle := cycle_in(parents):
            hint = "to use a node's actual value, put [] after it"
            raise error("cycle", span, f"this world has a cycle: {' -> '.join(cycle)}", hint)

    def _lookup(self, term: t.Lookup) -> Domain:
        rows: set[tuple[t.Level, ...]] = set()
        for row in term.keys.rows:
            if (key := tuple(cell.value for cell in row)) in rows:
                raise error("lookup", row[0].span, f"the row for {listed(map(show_level, key))} is repeated")
            rows.add(key)
        levels = []
        for arg, column in zip(term.args, zip(*term.keys.rows, strict=True), strict=True):
            domain = self.domain(arg)
            used = tuple(dict.fromkeys(cell.value for cell in column))
            if isinstance(arg, t.Const):
                self._admits("this comparison", of_levels(used), arg)
            elif domain.kind in ("continuous", "mixed"):
                raise error("lookup", arg.span, f"a lookup needs discrete nodes, and {show(arg)} is continuous")
            else:
                for constant in dict.fromkeys(column):
                    self._admits(show(arg), domain, constant)
            levels.append(tuple(dict.fromkeys(domain.levels + used)))
        if prod(map(len, levels)) > len(rows):
            absent = next(key for key in product(*levels) if key not in rows)
            which = (f"{show(arg)} = {show_level(level)}" for arg, level in zip(term.args, absent, strict=True))
            raise error("lookup", term.span, f"there is no row for {', '.join(which)}")
        return self._alternatives(term.values)

    def _measure(self, measure: t.Measure) -> None:
        for event in measure.evidence:
            with self.log.catching():
                self.event(event)
                self._check_mass(event, exact=True)
        for arg in measure.args:
            with self.log.catching():
                self._check_mass(arg, exact=measure.kind.endswith("density"))
                if measure.kind in ("P", "density", "logdensity"):
                    self.event(arg)
                elif measure.kind == "sample":
                    self.domain(arg)
                else:
                    self._number(arg)
        if measure.kind == "quantile":
            for q in self._constants(measure.args[1]):
                if isinstance(q.value, float) and not 0 < q.value < 1:
                    raise error("type", q.span, "a quantile's probability must be between 0 and 1, as in 0.9")

    def _attribution(self, term: t.Attribution) -> None:
        names = [item.value for item in self._constants(term.node)]
        if not names or not all(name in self.graph.nodes for name in names):
            message = f"a node is needed here, and {show(term.node)} does not run over nodes"
            raise error("not-a-node", term.node.span, message, f"write: for {show(term.node)} in ancestors(NODE)")
        self._number(term.target)
        for event in term.events:
            self.event(event)
        for part in (term.target, *term.events):
            self._check_mass(part, exact=False)

    def _check_mass(self, term: t.Term, exact: bool) -> None:
        """Only evidence and densities (`exact`) may give a continuous node one value: that has probability 0."""
        match term:
            case t.In(world, body):
                self._within(world, term.span)._check_mass(body, exact)
            case t.At(body):
                self._check_mass(body, exact)
            case t.Op("and", args):
                for arg in args:
                    self._check_mass(arg, exact)
            case t.Op(name, args):
                varying = [arg for arg in args if t.names_in(arg)]
                pointed = name in ("eq", "ne", "in") and len(varying) == 1 and not (exact and name == "eq")
                if pointed and self.domain(varying[0]).kind == "continuous":
                    subject = show(varying[0], 5)
                    hint = f"ask for density({subject} = ...), or give a range, as in a < {subject} <= b"
                    message = f"{subject} is continuous, so any one value of it has probability 0"
                    raise error("continuous-event", term.span, message, hint)
                for arg in args:
                    self._check_mass(arg, exact=False)


def _type_name(domain: Domain) -> str:
    return "a date" if domain.date else "text" if domain.kind == "text" else "a number"


def _check_dates(term: t.Op, domains: list[Domain]) -> None:
    """Dates compare with dates and subtract from dates. A number of days may be added to one, or taken from it."""
    numbers = [
        arg for arg, domain in zip(term.args, domains, strict=True) if domain.kind != "unknown" and not domain.date
    ]
    any_date = any(domain.date for domain in domains)
    if term.name == "add":
        if all(domain.date for domain in domains):
            raise error("type", term.span, "two dates cannot be added", "subtract them, or add a number of days")
    elif numbers and (term.name in PARTS or (domains[1].date if term.name == "sub" else any_date)):
        hint = _WRITE_A_DATE if isinstance(numbers[0], t.Const) else None
        raise error("type", numbers[0].span, f"a date is needed here, and {show(numbers[0])} is a number", hint)


def _unknown_level(subject: str, domain: Domain, constant: t.Const) -> DcglError:
    levels = [show_level(Date(level) if domain.date else level) for level in domain.levels]
    message = f"{subject} has no level {show_level(constant.value)}; its levels are {listed(levels)}"
    if constant.default_of or (domain == BINARY and isinstance(constant.value, str)):
        hint = f"say which levels to compare: treated = {levels[-1]}, control = {levels[0]}"
        hint = hint if constant.default_of else f"write 1 or 0 here; in an effect, {hint}"
        return error("unknown-level", constant.span, message, hint)
    return error("unknown-level", constant.span, message, nearest_level(constant.value, domain.levels))
