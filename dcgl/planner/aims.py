"""What a measure reads of the fits, so that they can be corrected there."""

from collections.abc import Iterable, Iterator
from math import inf, nextafter

from dcgl.model import terms as t
from dcgl.model.arithmetic import MIRRORED
from dcgl.model.graph import Graph
from dcgl.planner.plan import Aim

_ORDERINGS = ("lt", "le", "gt", "ge")


def aim_of(measure: t.Measure, graph: Graph, by_row: bool) -> Aim:
    def nodes(terms: Iterable[t.Term]) -> set[str]:
        return set() if by_row else {name for term in terms for name in t.names_in(term) if name in graph.nodes}

    assigned = {each.node for each in _parts(t.children(measure)) if isinstance(each, t.Assignment)}
    assigned &= graph.nodes.keys()
    moved = graph.descendants(assigned) - assigned
    given = nodes(measure.evidence) - assigned - moved
    compared = [each for each in _parts(measure.args) if isinstance(each, t.Op) and each.name in MIRRORED]
    shaped = nodes({"E": compared, "density": [], "logdensity": []}.get(measure.kind, measure.args)) - assigned
    cuts = sorted({cut for each in _parts(measure.evidence) for cut in _cuts(each) if cut[0] in given})
    return Aim(
        graph.ordered(assigned), graph.ordered(moved), graph.ordered(given), tuple(cuts), graph.ordered(shaped), by_row
    )


def _parts(terms: Iterable[t.Term]) -> Iterator[t.Term]:
    return (each for term in terms for each in t.walk(term, (t.Measure, t.Reduce)))


def _cuts(term: t.Term) -> Iterator[tuple[str, float]]:
    if isinstance(term, t.Op) and term.name in _ORDERINGS:
        for name, (subject, bound) in [(term.name, term.args), (MIRRORED[term.name], term.args[::-1])]:
            subject = subject.body if isinstance(subject, t.In) else subject
            if isinstance(subject, t.Var) and isinstance(bound, t.Const) and isinstance(bound.value, float):
                yield subject.name, bound.value if name in ("le", "gt") else nextafter(bound.value, -inf)
