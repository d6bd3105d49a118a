"""How the inputs that a plan needs are drawn: from the rows, or from a fitted density where rows cannot serve."""

from dataclasses import dataclass
from math import prod

from dcgl.data.study import Study
from dcgl.data.table import FEW_LEVELS, MAX_ONE_HOT_LEVELS

ROWS_PER_CELL = 20
FEW_CELLS = 8
"""So many combinations of levels are matched exactly, however short the table."""
FEW_FREE_INPUTS = 3
"""Up to so many inputs are drawn from a density given a continuous one, and not reweighted from the rows."""
FEW_INCOMPLETE_INPUTS = 6
"""With more, the rows of a sweep share one chain of conditional densities."""


@dataclass(frozen=True)
class InputSources:
    from_rows: tuple[str, ...]
    fitted: dict[str, tuple[str, ...]]
    """The inputs that come from a fitted conditional density, each with the inputs that it is conditioned on."""
    taken_as_given: tuple[str, ...]
    """Observed inputs whose likelihood is the same for every draw, so that they need no distribution at all."""


def has_enough_rows(rows: int, cells: int) -> bool:
    """Whether so many rows are enough to treat so many combinations of levels one by one."""
    return cells <= max(FEW_CELLS, rows / ROWS_PER_CELL)


def input_sources(
    study: Study,
    observed: list[str],
    scored: list[str],
    solved: list[str],
    free: list[str],
    synthetic: bool,
    by_row: bool,
) -> InputSources:
    """`observed` inputs have exact evidence, `scored` ones are asked for their density, and `solved` ones get their
    value from an equation over the others. `synthetic` draws copy no row. `by_row` says that the evidence is a row."""
    incomplete = sorted(
        study.missing_cells.keys() & {*observed, *free}, key=lambda name: (study.missing_cells[name], name)
    )
    if by_row and free and set(free) <= set(incomplete) and len(incomplete) > FEW_INCOMPLETE_INPUTS:
        # One chain serves every pattern of missing cells, where a chain for each would take a fit for each.
        complete = [name for name in observed if name not in incomplete]
        return InputSources((), _chain(complete, incomplete + scored + solved), tuple(complete))
    matched: list[str] = []
    for name in observed:
        domain = study.domains[name]
        few = domain.closed or 0 < len(domain.levels) <= FEW_LEVELS or domain.kind == "unknown"
        cells = prod(len(study.domains[other].levels) for other in [*matched, name])
        if few and (not matched or not study.table or has_enough_rows(study.table.size, cells)):
            matched.append(name)
    dense = [name for name in observed if name not in matched]
    # A fitted density of many levels is cheapest where it has few predictors.
    free = sorted(free, key=lambda name: -len(study.domains[name].levels))

    has_many_levels = any(len(study.domains[name].levels) > MAX_ONE_HOT_LEVELS for name in free)
    if synthetic or not free or (dense and len(free) <= max(len(dense), FEW_FREE_INPUTS) and not has_many_levels):
        return InputSources((), _chain(observed, scored + free + solved), tuple(observed))
    return InputSources(tuple(matched + free), _chain(matched + free, dense + scored + solved), ())


def _chain(start: list[str], names: list[str]) -> dict[str, tuple[str, ...]]:
    return {name: tuple(sorted(start + names[:index])) for index, name in enumerate(names)}
