"""Whether a query's sweeps and draws are within the limits, which is known before anything is trained."""

from math import prod

from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.model import terms as t
from dcgl.model.graph import Query
from dcgl.model.options import MAX_DRAWS
from dcgl.planner.sweeps import MAX_POINTS, Rows, axis_of, variables_in

DEFAULT_DRAWS = 1000
MAX_DRAWN_VALUES = 250_000_000


def check_sizes(query: Query, study: Study, rows: dict[str, Rows]) -> None:
    """What only a table could tell counts as 1 where there is none yet."""

    def length(sweep: t.Sweep) -> int:
        if isinstance(sweep.values, t.GridOf):
            return sweep.values.size
        if sweep.name in rows and (table := rows[sweep.name].table):
            return len(table.counts)
        if sweep.name in rows and _awaits_data(study):
            return 1
        axis = axis_of(sweep, study, lambda node, share: 0.0)
        assert isinstance(axis, list)
        return max(1, len(axis))

    def crossed(outer: dict[str, int], sweeps: tuple[t.Sweep, ...]) -> dict[str, int]:
        for sweep in sweeps:
            outer = outer | {sweep.name: length(sweep)}
            if (points := prod(outer.values())) > MAX_POINTS:
                raise error("limit", sweep.span, f"this sweep has {points:,} points, and the limit is {MAX_POINTS:,}")
        return outer

    def check(term: t.Term, outer: dict[str, int]) -> None:
        if isinstance(term, t.Reduce):
            outer = crossed(outer, term.sweeps)
        elif isinstance(term, t.Measure):
            outer = {name: outer[name] for name in variables_in(term) & outer.keys()}
        for child in t.children(term) if not isinstance(term, t.Sweep) else ():
            check(child, outer)

    lengths = crossed({}, query.sweeps)
    check(query.term, lengths)
    if query.is_sample:
        _check_draws(query, prod(lengths.values()), study.graph.options.updated(query.settings).draws or DEFAULT_DRAWS)


def _awaits_data(study: Study) -> bool:
    """A model with something to learn can be checked without its table, since it cannot be run without one."""
    return any(node.is_learned for node in study.graph.nodes.values())


def _check_draws(query: Query, points: int, draws: int) -> None:
    assert isinstance(query.term, t.Measure)
    hint = "ask for fewer: with draws = 10"
    values = draws * points * len(query.term.args)
    if draws * points > MAX_DRAWS:
        message = f"{draws:,} draws at each of {points:,} points is over the limit of {MAX_DRAWS:,} in all"
        raise error("limit", query.term.span, message, hint)
    if values > MAX_DRAWN_VALUES:
        message = f"these draws would hold {values:,} values, and the limit is {MAX_DRAWN_VALUES:,}"
        raise error("limit", query.term.span, message, hint)
