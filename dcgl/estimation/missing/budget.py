"""How much work the imputation models get.

EM always runs to convergence, in cycles whose length the missing information decides. The budget limits the search for
terms before that, and the precision after. It is one of the four below, by the size of the problem.
"""

from dataclasses import dataclass, replace

from dcgl.data.study import Study

PILOT_RECORDS = 2**13
"""On a table with over twice as many records, the models are first chosen and fitted on so many."""
LARGE_CELLS = 2**21
"""A problem is large if its imputations times its coefficients exceed this, or if it follows a pilot."""
WIDE_COEFFICIENTS = 100
"""A large problem with more coefficients is wide. Its many columns always show a further term, so its search is cut."""


@dataclass(frozen=True)
class Budget:
    """Limits on the work of `stochastic_em`, which defines cycles and rounds."""

    selections: tuple[int, int]
    """How often terms are selected for the means, and then for the scales and shapes."""
    searches_inputs: bool
    """Whether the inputs' models get terms too, and not only those of the nodes with parents."""
    cycles: int
    """The most cycles of EM after each selection."""
    rounds: int
    """The most rounds in one of those cycles."""
    margin: int
    """By what the length of the last cycles is multiplied, since few rows understate the missing information."""
    measured_sweeps: int
    """The most sweeps of the chains over which the final information is averaged."""


SMALL = Budget(selections=(3, 3), searches_inputs=True, cycles=2, rounds=32, margin=2, measured_sweeps=128)
LARGE = replace(SMALL, cycles=1, rounds=8, margin=1, measured_sweeps=4)
WIDE = replace(LARGE, selections=(2, 2))
WIDE_AFTER_PILOT = replace(LARGE, selections=(1, 0), searches_inputs=False)


def budget_for(imputations: int, coefficients: int, follows_pilot: bool) -> Budget:
    if imputations * coefficients <= LARGE_CELLS and not follows_pilot:
        return SMALL
    if coefficients <= WIDE_COEFFICIENTS:
        return LARGE
    return WIDE_AFTER_PILOT if follows_pilot else WIDE


def is_often_missing(name: str, study: Study) -> bool:
    """Whether a node lacks over √rows / 4 cells.

    If not, even the bias of poor imputations is small beside a standard error, and a first linear fit will do.
    """
    return study.table is not None and study.missing_cells.get(name, 0) > study.table.size**0.5 / 4
