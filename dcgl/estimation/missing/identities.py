"""Cells that the rest of their row gives exactly. They have no spread to be drawn from, so they are worked out."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from dcgl.data.identities import as_formula
from dcgl.data.study import Study
from dcgl.data.table import Table
from dcgl.diagnostics import Log
from dcgl.estimation.dataset import Dataset
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.units.tensors import torch_on

MAX_ROWS, ROUNDING = 2**11, 1e-9
"""On about so many rows, a column is linear in others if they leave less than this share of its norm."""


def collinear_inputs(study: Study, inputs: list[str]) -> dict[str, t.Term]:
    """The incomplete inputs that are linear in earlier ones, as degrees Fahrenheit are in Celsius."""
    assert study.table is not None
    collinear: dict[str, t.Term] = {}
    for place, name in enumerate(inputs):
        if name not in study.missing_cells:
            continue
        earlier = [other for other in inputs[:place] if other not in collinear and not study.domains[other].nominal]
        node = replace(study.graph.nodes[name], parents=_independent(earlier, name, study.table))
        exact = as_formula(node, study.table, study.domains, Log())
        if exact and exact.formula and exact.parents:
            collinear[name] = exact.formula
    return collinear


def _independent(names: list[str], beside: str, table: Table) -> tuple[str, ...]:
    """Those that are not linear in earlier ones, in the rows that have them all and the node `beside`."""
    names = [name for name in names if name in table.values]
    rows = np.flatnonzero(~np.isnan(sum(table.values[name] for name in (*names, beside))))
    rows = rows[:: 1 + len(rows) // MAX_ROWS]
    design = np.column_stack([np.ones(len(rows)), *(table.values[name][rows] for name in names)])
    left = np.abs(np.diagonal(np.linalg.qr(design / (np.linalg.norm(design, axis=0) + 1e-300), "r")))
    return tuple(compress(names, left[1:] > ROUNDING))


def solved(collinear: Mapping[str, t.Term], study: Study, dataset: Dataset) -> Dataset:
    """The dataset with every cell filled in that is the only one missing from a linear formula."""
    values = dict(dataset.values)
    formulas = {**collinear, **{name: node.formula for name, node in study.graph.nodes.items() if node.formula}}
    nodes = {name: {name, *t.names_in(formula)} for name, formula in formulas.items()}
    incomplete = [name for name, read in nodes.items() if read <= values.keys() and not dataset.showing([], read).all()]
    if not incomplete:
        return dataset
    while True:
        before = dict(values)
        for name in incomplete:
            _solve(name, formulas[name], values, study)
        if all(values[name] is before[name] for name in values):  # A column is replaced only if a cell is filled.
            return replace(dataset, values=values)


def _solve(name: str, formula: t.Term, values: dict[str, Tensor], study: Study) -> None:
    given = {parent: values[parent] for parent in t.names_in(formula)}

    def at(columns: Mapping[str, Tensor]) -> Tensor:
        return evaluate_on(columns, formula, torch_on(values[name].device))

    for parent, column in given.items() if _is_linear(formula) else ():
        zero, one = (at(given | {parent: torch.full_like(column, fill)}) for fill in (0, 1))
        values[parent] = _filled(parent, column, (values[name] - zero) / (one - zero), study)
    if given:
        lacking = torch.stack([column.isnan() for column in given.values()]).any(0)
        values[name] = _filled(name, values[name], at(given).masked_fill(lacking, torch.nan), study)


def _filled(name: str, column: Tensor, solution: Tensor, study: Study) -> Tensor:
    """Rounding must not take a cell off the node's levels, or out of what its family allows."""
    rows, domain = column.isnan() & solution.isfinite(), study.domains[name]
    if not rows.any() or not len(seen := column[~column.isnan()]):
        return column
    cells = solution[rows]
    if domain.levels:
        levels = seen.unique()
        cells = levels[torch.bucketize(cells, (levels[1:] + levels[:-1]) / 2)]
    elif (seen == seen.round()).all():
        cells = cells.round()
    if study.graph.nodes[name].family not in (None, "Input", "Normal"):
        cells = cells.clamp(seen.min(), seen.max())
    return column.masked_scatter(rows, cells)


def _is_linear(term: t.Term) -> bool:
    match term:
        case t.Op("add" | "sub" | "neg", args):
            return all(map(_is_linear, args))
        case t.Op("mul", (t.Const(), other) | (other, t.Const())) | t.Op("div", (other, t.Const())):
            return _is_linear(other)
    return isinstance(term, t.Var | t.Const)
