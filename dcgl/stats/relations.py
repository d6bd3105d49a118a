"""Exact collinearity: columns that are constant, copies, or linear combinations of others."""

from collections.abc import Mapping

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.identities import linear_formula
from dcgl.data.table import Table
from dcgl.diagnostics import Source, Span
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode
from dcgl.model.domains import Domain

TOLERANCE = 1e-3
"""The share of a column's spread that may be left over, for cells that were rounded."""
SPARE_ROWS = 5
"""How many more rows than columns it takes for an exact fit to mean something."""

_NOWHERE = Span(Source("<table>", ""))


def exact_relations(table: Table, domains: Mapping[str, Domain]) -> list[tuple[str, t.Term]]:
    """Each column that the others determine linearly, with its formula. Those that are left determine none of
    themselves. Text columns are found only where they are constant or the same as another."""
    relations: list[tuple[str, t.Term]] = []
    numeric: dict[str, Floats] = {}
    texts: dict[bytes, str] = {}
    for name in domains:
        values = table.values.get(name)
        if values is None or np.isnan(values).all():
            continue
        if np.nanmin(values) == np.nanmax(values):
            relations.append((name, t.Const(decode(values[~np.isnan(values)][:1])[0], span=_NOWHERE)))
        elif not domains[name].nominal:
            numeric[name] = values
        elif (first := texts.setdefault(values.tobytes(), name)) != name:
            relations.append((name, t.Var(first, span=_NOWHERE)))
    # Columns with gaps come second, so that their gaps cost the others no rows.
    relations += _sums({name: values for name, values in numeric.items() if not np.isnan(values).any()})
    if any(np.isnan(values).any() for values in numeric.values()):
        relations += _sums({name: values for name, values in numeric.items() if name not in dict(relations)})
    return relations


def _sums(columns: dict[str, Floats]) -> list[tuple[str, t.Term]]:
    """Regresses each column on the earlier independent ones, and gives a formula wherever no residual is left."""
    if len(columns) < 2:
        return []
    names = list(columns)
    rows = np.column_stack(list(columns.values()))
    rows = rows[~np.isnan(rows).any(axis=1)]
    if not len(rows):
        return []
    centres, spreads = rows.mean(axis=0), rows.std(axis=0)
    standard = (rows - centres) / np.where(spreads > 0, spreads, 1)
    gram, relations, free = standard.T @ standard / len(rows), [], list[int]()
    for column in np.flatnonzero(spreads > 0).tolist():
        slopes = np.linalg.lstsq(gram[np.ix_(free, free)], gram[free, column])[0] if free else np.zeros(0)
        used = {other: slope for other, slope in zip(free, slopes, strict=True) if abs(slope) > 3 * TOLERANCE}
        free.append(column)
        involved, weights = [*used, column], np.array([*used.values(), -1.0])
        # An outlier can make most of a column's spread, so the residuals are also set against its typical size.
        if gram[column, column] - slopes @ gram[free[:-1], column] > TOLERANCE**2 or len(rows) < len(free) + SPARE_ROWS:
            continue
        typical = np.median(np.abs(standard[:, column] - np.median(standard[:, column]))) or 1.0
        if np.median(np.abs(standard[:, involved] @ weights)) > 10 * TOLERANCE * typical:
            continue
        # The subject is the column whose formula has the fewest minus signs, and then the largest one.
        subject = min(
            reversed(range(len(involved))),
            key=lambda place: ((weights * weights[place] > 0).sum(), -float(f"{spreads[involved[place]]:.6g}")),
        )
        target = involved[subject]
        others = involved[:subject] + involved[subject + 1 :]
        formula = _formula(rows[:, target], rows[:, others], [names[other] for other in others])
        relations.append((names[target], formula))
        free.remove(target)
    return relations


def _formula(target: Floats, others: Floats, names: list[str]) -> t.Term:
    """The least-squares equation for `target`, rounded as a person would write it."""
    centred = others - others.mean(axis=0)
    slopes = np.linalg.lstsq(centred / centred.std(axis=0), target - target.mean())[0] / centred.std(axis=0)
    slopes = np.array([float(f"{slope:.4g}") for slope in slopes])
    offset = float(np.mean(target - others @ slopes))
    offset = float(f"{offset:.6g}") if abs(offset) > TOLERANCE * target.std() else 0.0
    return linear_formula([*slopes.tolist(), offset], names, _NOWHERE)
