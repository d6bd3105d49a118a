"""Finds nodes that are declared as learned and are in fact exact linear functions of their parents."""

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.table import GLANCE, Table
from dcgl.diagnostics import Log, Span
from dcgl.model import terms as t
from dcgl.model.domains import Domain
from dcgl.model.graph import Node
from dcgl.model.printer import show, show_name

_TOLERANCE = 1e-7
"""The greatest residual, in standard deviations of the node, that counts as rounding."""


def as_formula(node: Node, table: Table, domains: dict[str, Domain], log: Log) -> Node | None:
    """The node made deterministic, if it has no noise to fit."""
    if not node.parents or node.formula or node.written or node.latent or node.censored or domains[node.name].closed:
        return None
    parents = [name for name in node.parents if name in table.values and not domains[name].nominal]
    if any(domains[name].date for name in (node.name, *parents)):  # a date is no number to multiply
        return None
    rows = np.flatnonzero(~np.any([np.isnan(table.values[name]) for name in (node.name, *parents)], axis=0))

    def system(rows: Indices) -> tuple[Floats, Floats]:
        design = np.column_stack([*(table.values[name][rows] for name in parents), np.ones(len(rows))])
        return design, table.values[node.name][rows]

    if not len(rows) or _exact_slopes(*system(rows[:GLANCE])) is None:
        return None
    design, target = system(rows)
    slopes = _exact_slopes(design, target)
    width = design.shape[1]
    # Collinear parents leave the formula open, and a line passes through a few points by chance.
    if slopes is None or np.linalg.matrix_rank(design) < width or len(np.unique(design, axis=0)) < width + 2:
        return None
    formula = linear_formula(slopes, parents, node.span)
    message = f"{node.name} equals {show(formula)} in every row, so it has no noise and is treated as deterministic"
    log.warn("exact-function", node.span, message, f"write: node {show_name(node.name)} = {show(formula)}")
    return Node(node.name, node.span, t.names_in(formula), formula=formula, source=node.source)


def _exact_slopes(design: Floats, target: Floats) -> list[float] | None:
    """The least-squares coefficients, to nine digits, if they leave no residual."""
    scales = np.abs(design).max(axis=0) + 1e-300
    slopes = np.linalg.lstsq(design / scales, target)[0]
    slack = _TOLERANCE * target.std() + 1e-13 * np.abs(target).max()
    if np.abs(design / scales @ slopes - target).max() > slack:
        return None
    return [float(f"{slope:.9g}") for slope in np.where(np.abs(slopes) > 10 * slack, slopes / scales, 0)]


def linear_formula(slopes: list[float], parents: list[str], span: Span) -> t.Term:
    formula: t.Term | None = None
    for slope, name in zip(slopes, [*parents, None], strict=True):
        if not slope:
            continue
        factor = abs(slope) if formula else slope
        part: t.Term = t.Const(factor, span=span)
        if name:
            variable = t.Var(name, span=span)
            part = variable if factor == 1 else t.Op("mul", (part, variable), span=span)
        formula = t.Op("sub" if slope < 0 else "add", (formula, part), span=span) if formula else part
    return formula or t.Const(0.0, span=span)
