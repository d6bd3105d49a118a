"""A treatment that stays on once it begins: which level is the treated one, and whether the table shows it begin."""

from contextlib import suppress

from dcgl.diagnostics import DcglError, error
from dcgl.model import terms as t
from dcgl.model.printer import show_name
from dcgl.planner.term_builder import TermBuilder, conjuncts, equation


def arms(treated: t.Term, build: TermBuilder) -> tuple[t.Level, t.Level]:
    """The untreated level and the treated one, from the event that a row is treated."""
    subject, value = t.children(treated)
    assert isinstance(subject, t.Var) and isinstance(value, t.Const)
    levels = build.two_levels(subject.name) or (0.0, 1.0)
    return next(level for level in levels if level != value.value), value.value


def treated_event(treatment: str, build: TermBuilder, whole: t.Term) -> t.Term:
    """The event that a row is treated. Of two levels other than 0 and 1, it is the one that units move to and keep."""
    domain, table, node = build.study.domains[treatment], build.study.table, build.var(treatment)
    if domain.codes == (0.0, 1.0):
        return build.op("eq", node, domain.levels[1])
    if domain.may_be_event:
        return build.op("eq", node, 1.0)
    if len(domain.levels) != 2:
        hint = f"say which rows are treated, as in: node {show_name(treatment)} from COLUMN > 0"
        message = f"before and after needs a treatment of two levels, and {treatment} is not"
        raise error("type", build.span, message, hint)
    events = [build.op("eq", node, level) for level in _as_asked(treatment, domain.levels, whole)]
    if table is not None and table.periods is not None and treatment in table.values:
        from dcgl.data.adoption import Adoption

        for event in events:
            with suppress(DcglError):
                Adoption.of(table, build.study.graph, event, build.span)
                return event
    return events[0]


def _as_asked(treatment: str, levels: tuple[t.Level, ...], whole: t.Term) -> list[t.Level]:
    """The levels, with that first which a query takes for the treated one: it is evidence, or the other is assigned."""
    parts, node = list(t.walk(whole)), t.Var(treatment, span=whole.span)
    evidence = conjuncts(event for part in parts if isinstance(part, t.Measure) for event in part.evidence)
    equations = list(map(equation, evidence))
    assigned = [part.value for part in parts if isinstance(part, t.Assignment) and part.node == treatment]

    def rank(level: t.Level) -> tuple[bool, bool]:
        value = t.Const(level, span=whole.span)
        return (node, value) not in equations, value in assigned

    return sorted(levels, key=rank)


def check_rows(treated: t.Term, build: TermBuilder, compares: bool) -> None:
    """Errors for a table in which there is no before and after; or, if it `compares`, nothing to compare that with."""
    graph, table, (name,) = build.study.graph, build.study.table, t.names_in(treated)
    if (graph.data or table) and not (graph.data and graph.data.time):
        hint = "add to the data statement: panel COLUMN time COLUMN"
        raise error("no-time", build.span, f"nothing says when {name} began, since the rows have no time", hint)
    if table is None or table.periods is None:
        return
    if name not in table.values:
        raise error(
            "unknown-column", build.span, f"{table.name} has no column for {name}, so nothing shows when it began"
        )
    from dcgl.data.adoption import Adoption

    adoption = Adoption.of(table, graph, treated, build.span)
    starts = adoption.start[~adoption.is_always_treated]
    if not adoption.is_untreated.any():
        raise error("no-untreated-rows", build.span, f"every row is treated by {name}, so there is no untreated row")
    if starts.min() == float("inf"):
        what = "every treated unit is treated throughout" if adoption.is_always_treated.any() else "no row is treated"
        raise error("no-treated-rows", build.span, f"no unit is seen both before and after {name}: {what}")
    if compares and adoption.last_untreated.max() < starts.min():
        message = f"there is no untreated row to compare with: once {name} has begun in any unit, it has in all"
        hint = "add units that are treated later, or never"
        if adoption.is_unknown.any():
            hint = f"some units have no {name} in any row; if they are never treated, say so in those rows"
        raise error("no-untreated-rows", build.span, message, hint)
