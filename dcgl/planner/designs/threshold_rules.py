"""A model's formulas as functions of a running variable: where they jump, and what they are on either side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from dcgl.arrays import Floats, np
from dcgl.data.study import Study
from dcgl.model import terms as t
from dcgl.model.arithmetic import COMPARISONS, MIRRORED, STEP_FUNCTIONS, decode, encode, evaluate_on, fold
from dcgl.model.graph import Node, closure
from dcgl.planner.estimand import rewritten
from dcgl.planner.term_builder import at_nodes


def nudge(value: float) -> float:
    """A distance that is far above rounding error, and far below any that matters."""
    return 1e-9 * max(1.0, abs(value))


@cache
def _grid() -> Floats:
    """Numbers up to 10¹³ of either sign, 1% apart."""
    return np.sinh(np.linspace(-31, 31, 6201))


def _is_function_of(term: t.Term, name: str) -> bool:
    """Whether the term is arithmetic on this node and on constants alone."""
    leaves = {part for part in t.walk(term) if not isinstance(part, t.Op | t.Lookup | t.Const)}
    return leaves == {t.Var(name, span=term.span)}


def _is_step(term: t.Term) -> bool:
    return isinstance(term, t.Op) and term.name in STEP_FUNCTIONS


def _inputs(node: Node) -> list[t.Term]:
    """What a node's mechanism reads: its formula, or the parameters that are written out, and else its parents."""
    parents: list[t.Term] = [t.Var(parent, span=node.span) for parent in node.parents]
    if node.policy:
        return parents
    if node.formula:
        return [node.formula]
    return [*node.written.values(), *([] if node.is_written else parents)]


@dataclass(frozen=True)
class ScoreRules:
    """The formulas of a study, written out in terms of the node `score` and of the other random nodes."""

    study: Study
    score: str

    @classmethod
    def of(cls, study: Study, running: str) -> "ScoreRules":
        """A running variable that only rescales another node shares its rules, so they are read in that one."""
        sources = study.graph.sources([running])
        if len(sources) == 1 and running not in sources:
            rules = cls(study, sources.pop())
            scale = rules.expanded(t.Var(running, span=study.graph.nodes[running].span))
            if _is_function_of(scale, rules.score) and not any(map(_is_step, t.walk(scale))):
                values = rules.evaluated(scale, _grid())
                rises = np.diff(values[np.isfinite(values)])
                if (rises >= 0).all() or (rises <= 0).all():
                    return rules
        return cls(study, running)

    def expanded(self, term: t.Term, world: t.World = ()) -> t.Term:
        """The term with each formula and each assignment written out. Worlds are dropped from the other nodes.

        Where the score is a difference, a comparison of its two parts becomes one of the score with 0.
        """

        def change(part: t.Term) -> t.Term | None:
            if isinstance(part, t.In):
                return self.expanded(part.body, part.world)
            if isinstance(part, t.Op) and part.name in COMPARISONS:
                for name, sides in ((part.name, part.args), (MIRRORED[part.name], part.args[::-1])):
                    if self.study.graph.nodes[self.score].formula == replace(part, name="sub", args=sides):
                        score, zero = t.Var(self.score, span=part.span), t.Const(0.0, span=part.span)
                        return replace(part, name=name, args=(score, zero))
            if not isinstance(part, t.Var):
                return part if isinstance(part, t.Measure | t.Reduce | t.DesignTerm) else None
            if assignment := next((one for one in world if one.node == part.name), None):
                return self.expanded(assignment.value, tuple(one for one in world if one is not assignment))
            node = self.study.graph.nodes[part.name]
            is_kept = node.policy or part.name == self.score
            return self.expanded(node.formula, world) if node.formula and not is_kept else part

        return rewritten(term, change)

    @cached_property
    def downstream(self) -> set[str]:
        """The other nodes that may read the score, or what it is computed from."""
        graph = self.study.graph
        return graph.descendants(graph.sources([self.score])) - graph.ancestors([self.score])

    @cached_property
    def has_steps(self) -> bool:
        """Whether any mechanism compares or rounds the score, alone or with other nodes."""
        parts = (part for term in self.mechanisms(self.study.graph.nodes) for part in t.walk(term))
        return any(_is_step(part) and self.score in t.names_in(part) for part in parts)

    def evaluated(self, term: t.Term, scores: Floats | float) -> Floats:
        return evaluate_on({self.score: np.asarray(scores, dtype=float)}, term)

    def steps(self, terms: Iterable[t.Term]) -> list[t.Term]:
        """The comparisons and roundings of the score alone in some expanded terms."""
        parts = (part for term in terms for part in t.walk(term))
        return list(dict.fromkeys(part for part in parts if _is_step(part) and _is_function_of(part, self.score)))

    def mechanisms(self, names: Iterable[str]) -> list[t.Term]:
        """All that these nodes read, expanded, if the score is upstream of them."""
        graph = self.study.graph
        downstream = graph.ordered(self.downstream.intersection(names))
        return [self.expanded(term) for name in downstream for term in _inputs(graph.nodes[name])]

    def jumps(self, step: t.Term) -> list[float]:
        """The scores at which a step changes its value, found by bisection between the points of a grid."""
        values = self.evaluated(step, _grid())
        changes = np.flatnonzero(abs(np.diff(values)) > 0)
        low, high = _grid()[changes], _grid()[changes + 1]
        for _ in range(60):
            middle = (low + high) / 2
            is_before = self.evaluated(step, middle) == values[changes]
            low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
        return [float(f"{round(score, 13):.13g}") + 0.0 for score in high.tolist()]

    def solved(self, event: t.Term) -> float | None:
        """The one value that an expanded equation gives the score, if it is such an equation."""
        match event:
            case t.Op("eq", (t.Var(self.score), t.Const(value))) | t.Op("eq", (t.Const(value), t.Var(self.score))):
                return None if isinstance(value, str) else float(value)
            case t.Op("eq", sides) if _is_function_of(event, self.score) and not self.steps(sides):
                roots = self.jumps(replace(event, name="ge"))
                return roots[0] if len(roots) == 1 else None
        return None


@dataclass(frozen=True)
class Threshold:
    """The rules near one value of the score, among the units of whom something is `known`."""

    rules: ScoreRules
    value: float
    below: float
    above: float
    """With `below`, scores that lie just to either side."""
    known: tuple[t.Term, ...] = ()
    """Events on nodes that neither a rule nor an assignment can affect."""

    def reduced(self, term: t.Term, near: float | None) -> t.Term:
        """An expanded term in the limit from the score `near`, as simple as what is known makes it.

        A step is read at that score, and all else at the threshold. With None, the score is left as it is.
        """
        rules = self.rules
        if term in self.known:
            return t.Const(1.0, span=term.span)
        if term == t.Var(rules.score, span=term.span):
            return term if near is None else t.Const(self.value, span=term.span)
        if near is not None and _is_step(term) and self._may_jump(term := self.reduced(term, None)):
            return replace(self, value=near)._within(term, near)
        return self._within(term, near)

    def agrees(self, term: t.Term, side: float) -> bool:
        """Whether each random node in the term, in its world and at the threshold, is what it is in fact on a side.

        It is if it reads the same there, and so does every random node upstream of it.
        """
        for world, node in self._instances(term):
            for read in _inputs(node):
                there = self.reduced(self.rules.expanded(read, world), self.value)
                if there != self.reduced(self.rules.expanded(read), side):
                    return False
        return True

    @cached_property
    def jumping(self) -> tuple[str, ...]:
        """The nodes whose mechanism reads something else on one side than on the other."""
        graph = self.rules.study.graph

        def jumps(name: str) -> bool:
            terms = map(self.rules.expanded, _inputs(graph.nodes[name]))
            return any(self.reduced(term, self.below) != self.reduced(term, self.above) for term in terms)

        return tuple(filter(jumps, graph.ordered(self.rules.downstream)))

    def _instances(self, term: t.Term) -> Iterator[tuple[t.World, Node]]:
        nodes = self.rules.study.graph.nodes
        for part in dict.fromkeys(t.walk(at_nodes(term), (t.In, t.Measure))):
            if isinstance(part, t.In | t.Var):
                world, body = (part.world, part.body) if isinstance(part, t.In) else ((), part)
                assigned = {assignment.node: t.names_in(assignment.value) for assignment in world}
                upstream = closure(t.names_in(body), lambda name: assigned.get(name, nodes[name].parents))  # noqa: B023
                yield from ((world, nodes[name]) for name in upstream - assigned.keys() if not nodes[name].formula)

    def _may_jump(self, step: t.Term) -> bool:
        """A step that also reads a continuous node jumps at a different score for each unit, and so at none."""
        names, domains = t.names_in(step), self.rules.study.domains
        others = [domains[name] for name in names if name != self.rules.score]
        return self.rules.score in names and all(domain.kind != "continuous" for domain in others)

    def _within(self, term: t.Term, near: float | None) -> t.Term:
        if isinstance(term, t.Op | t.Lookup):
            term = fold(t.mapped(term, lambda part: self.reduced(part, near)))
        match term:
            case t.Op("and" | "mul", args) if t.Const(0.0, span=term.span) in args:
                return t.Const(0.0, span=term.span)
            case t.Op("or", args) if t.Const(1.0, span=term.span) in args:
                return t.Const(1.0, span=term.span)
            case t.Lookup(args, keys, values) if args in keys.rows:
                return self.reduced(values[keys.rows.index(args)], near)
            case _ if t.Op("not", (term,), span=term.span) in self.known:
                return t.Const(0.0, span=term.span)
        return self._implied(term)

    def _implied(self, term: t.Term) -> t.Term:
        """A function of one node as a constant, if it has one value wherever what is known of that node holds."""
        name = next(iter(t.names_in(term)), "")
        events = [event for event in self.known if _is_function_of(event, name)]
        if not (events and _is_function_of(term, name)):
            return term
        parts = (part for root in (term, *events) for part in t.walk(root))
        named = [encode(part.value) for part in parts if isinstance(part, t.Const)]
        nearby = [value + step * nudge(value) for value in named for step in (-1, 0, 1)]
        tried = np.array([*map(encode, self.rules.study.domains[name].levels)] or [*nearby, *_grid()])
        possible = tried[np.all([evaluate_on({name: tried}, event) == 1 for event in events], axis=0)]
        values = np.unique(evaluate_on({name: possible}, term))
        if len(values) != 1 or np.isnan(values[0]):
            return term
        (level,) = decode(values)
        return t.Const(level if isinstance(level, str) else float(level), span=term.span)
