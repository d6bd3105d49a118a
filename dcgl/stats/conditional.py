"""Conditional independence tests: the generalised covariance measure (Shah and Peters 2020), over several features.

Features of both columns are regressed on a basis of those given, and score tests ask whether the two sets of residuals
are correlated. The bias is the product of the two regressions' errors, and the variance is estimated from the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from dcgl.arrays import Floats, Indices
from dcgl.data.table import Table
from dcgl.model.domains import Domain
from dcgl.stats.bases import GROUPS, Projection, Variable, series_regression
from dcgl.stats.cells import cells_of
from dcgl.stats.complete_cases import complete_case_weights
from dcgl.stats.design import Design, design_of, products
from dcgl.stats.multiplicity import sidak

MAX_ROWS = 50_000
MAX_PRODUCTS = 48
"""The most degrees of freedom in the test of an association that varies."""
SCREEN_FEATURES = 9
_EXACT = 1e-10
"""A residual variance under this is rounding error."""

_cached_regression = lru_cache(maxsize=1)(series_regression)
"""Tests in a row often have the same columns given."""


@dataclass(frozen=True)
class Dependence:
    p_value: float
    strength: float = 0.0
    """The largest canonical correlation between the two columns' residuals, from 0 to 1."""


class IndependenceTests:
    """Tests on one table, or on the `rows` of it that a mask picks. They are symmetric, and results are kept."""

    def __init__(self, table: Table, domains: Mapping[str, Domain], rows: np.ndarray | None = None) -> None:
        self.table, self.domains = table, domains
        kept = np.arange(len(table.counts)) if rows is None else np.flatnonzero(rows)
        self.rows, self.design = design_of(table, _subsample(table, kept))
        self._variables: dict[str, Variable] = {}
        self._results: dict[tuple[str, ...], Dependence] = {}
        self._incomplete = {name for name, values in table.values.items() if np.isnan(values[self.rows]).any()}

    def p_value(self, a: str, b: str, given: Sequence[str] = ()) -> float:
        """The p-value of "a and b are independent given these". It is 1 where those given determine a or b."""
        return self.dependence(a, b, given).p_value

    def dependence(self, a: str, b: str, given: Sequence[str] = ()) -> Dependence:
        """The same test, with the strength of the dependence."""
        names = (*sorted((a, b)), *sorted(given))
        if names not in self._results:
            variables, design = self.complete_cases(names)
            self._results[names] = dependence(variables, design) if variables else Dependence(1.0)
        return self._results[names]

    def screen(self, a: str, b: str, given: Sequence[str] = ()) -> float:
        """A quicker p-value from partial correlations, whose time does not grow with the rows. It assumes additive
        effects and homoscedastic noise, so `p_value` should confirm a dependence that it finds.

        It is `p_value` itself for discrete columns, clusters, sampling weights, missing cells and dates.
        """
        from scipy.special import chdtrc

        names = (a, b, *given)
        is_plain = self._is_iid and self._incomplete.isdisjoint(names)
        is_plain = is_plain and not any(self.domains[name].date for name in given)
        if not is_plain or all(self._variable(name).is_discrete for name in names):
            return self.p_value(a, b, given)
        gram, places = self._gram
        index = np.concatenate([places[name] for name in (*given, a, b)])
        first, second = len(places[a]), len(places[b])
        block = gram[np.ix_(index, index)]
        start = len(index) - first - second
        coefficients = np.linalg.solve(block[:start, :start] + 1e-11 * np.eye(start), block[:start, start:])
        partial = block[start:, start:] - block[start:, :start] @ coefficients
        if not (first and second) or min(partial[0, 0], partial[first, first]) < 10 * _EXACT:
            return 1.0
        blocks = partial[:first, :first], partial[first:, first:]
        roots = [np.linalg.cholesky(covariance + 1e-9 * np.eye(len(covariance))) for covariance in blocks]
        squares = np.linalg.solve(roots[1], np.linalg.solve(roots[0], partial[:first, first:]).T) ** 2
        i, j = (len(places[name]) if self._variable(name).nominal else 1 for name in (b, a))
        parts = [(0.6, squares[:i, :j]), (0.2, squares[i:, :j]), (0.2, squares[:i, j:])]
        freedom = max(self.design.units - start - 1, 0)
        parts = [(share, part) for share, part in parts if part.size]
        return sidak([chdtrc(part.size, freedom * part.sum()) for _, part in parts], [share for share, _ in parts])

    def complete_cases(self, names: Sequence[str]) -> tuple[list[Variable], Design]:
        """The columns in their complete cases (no columns, if there is none), and those cases' weighted design."""
        if len(self.rows) and not self._incomplete.intersection(names):
            return [self._variable(name) for name in names], self.design
        present = ~np.isnan(np.sum([self.table.values[name][self.rows] for name in names], axis=0))
        if not present.any():
            return [], self.design
        rows, design = design_of(self.table, self.rows[present])
        complete = [self._variable(name) for name in self._complete]
        design = replace(design, survey=design.survey * complete_case_weights(present, complete, self.design))
        return [self._in_rows(name, rows, design) for name in names], design

    def _variable(self, name: str) -> Variable:
        if name not in self._variables:
            self._variables[name] = self._in_rows(name, self.rows, self.design)
        return self._variables[name]

    def _in_rows(self, name: str, rows: Indices, design: Design) -> Variable:
        domain = self.domains[name]
        return Variable(self.table.values[name][rows], design.share, domain.nominal, domain.date)

    @cached_property
    def _complete(self) -> list[str]:
        return [name for name in self.table.values if name in self.domains and name not in self._incomplete]

    @cached_property
    def _is_iid(self) -> bool:
        return bool(len(self.rows)) and self.design.starts is None and not np.ptp(self.design.survey)

    @cached_property
    def _gram(self) -> tuple[Floats, dict[str, Indices]]:
        """The correlations of all columns' features, and where each column's are. Its first is the column itself."""
        size = int(np.clip(self.design.units / 60, 2, SCREEN_FEATURES))
        names, blocks = self._complete, []
        for variable in map(self._variable, names):
            trend = self.design.standardised(variable.indicators(GROUPS) if variable.nominal else variable.raw)
            blocks.append(np.hstack([trend, _orthogonalised(trend, variable.splines(size), self.design)]))
        weighted = np.hstack(blocks) * np.sqrt(self.design.share)[:, None]
        places = np.split(np.arange(weighted.shape[1]), np.cumsum([block.shape[1] for block in blocks])[:-1])
        return weighted.T @ weighted, dict(zip(names, places, strict=True))


def dependence(variables: Sequence[Variable], design: Design) -> Dependence:
    """Tests whether the first two variables are independent given the others.

    Five score tests share the level: the two linear terms; each against the other's polynomials; the polynomials, which
    also see variances that move together; and an association that varies with what is given. The shares are a local
    heuristic, which gives half to the commonest kind of dependence.
    """
    (a, b, *given), design = _as_counts(variables, design)
    if min(len(a.distinct), len(b.distinct)) < 2:
        return Dependence(1.0)
    given = [variable for variable in given if len(variable.distinct) > 1]
    projection, targets, modifiers = _regression(a, b, given, design)
    if projection.rank > design.counts.sum() - 3:
        return Dependence(1.0)
    (a_trend, a_curves), (b_trend, b_curves) = (
        _residual_features(variable, target, projection, design)
        for variable, target in zip((a, b), targets, strict=True)
    )
    if not (a_trend.size and b_trend.size):
        return Dependence(1.0)
    modifiers = modifiers[:, : min(GROUPS, MAX_PRODUCTS // (a_trend.shape[1] * b_trend.shape[1]))]
    parts = [
        (0.5, a_trend, b_trend),
        (0.125, a_trend, b_curves),
        (0.125, a_curves, b_trend),
        (0.1, a_curves[:, :2], b_curves[:, :2]),
        (0.15, _orthogonalised(a_trend, products(a_trend, modifiers), design), b_trend),
    ]
    parts = [(share, left, right) for share, left, right in parts if left.size and right.size]
    inflation = 1 / (1 - min(projection.rank / design.units, 0.75))
    p_value = sidak([design.test(left, right, inflation) for _, left, right in parts], [part[0] for part in parts])
    left, right = (design.standardised(np.hstack(blocks)) for blocks in ((a_trend, a_curves), (b_trend, b_curves)))
    return Dependence(p_value, min(1.0, float(np.linalg.norm((left.T * design.share) @ right, 2))))


def _regression(
    a: Variable, b: Variable, given: Sequence[Variable], design: Design
) -> tuple[Projection, list[Floats], Floats]:
    """The regression on those given; a and b on the scales that suit it; and [rows, features] of effect modifiers.

    Splines of the two fitted values join the basis, as in a single-index model, to take in link functions.
    """
    projection = _cached_regression(tuple(given), design)
    targets = [_target(variable, projection, design) for variable in (a, b)]
    modifiers = np.empty((len(design.share), 0))
    if given and all(variable.is_discrete for variable in given) and projection.cells.max() < GROUPS:
        modifiers = Variable(projection.cells.astype(float), design.share, nominal=True).indicators(GROUPS)
    elif 0 < len(given) <= GROUPS:
        modifiers = np.hstack([other.indicators(4) if other.nominal else other.normal_score for other in given])
    if len(given) > 1 and projection.features.size:
        fitted = [target[:, 0] - projection.residuals(target)[:, 0] for target in targets]
        first, second = (Variable(values.round(9), design.share) for values in fitted)
        size = int(np.clip(design.units / 60, 2, 10))
        mixed = products(first.low_order(size // 3 or 1), second.low_order(size // 3 or 1))
        projection = projection.extended(np.hstack([first.splines(size), second.splines(size), mixed]))
    return projection, targets, modifiers - design.share @ modifiers


def _target(variable: Variable, projection: Projection, design: Design) -> Floats:
    """The column or its Normal score, whichever leaves residuals of lower kurtosis; or dummies if it is nominal."""
    if variable.nominal:
        return variable.indicators(GROUPS)
    both = np.hstack([variable.raw, variable.normal_score])
    squares = projection.residuals(both) ** 2
    variances = design.share @ squares
    if variances[0] < _EXACT or variable.is_discrete:
        return variable.raw
    raw, score = design.share @ squares**2 / (variances**2 + 1e-300)
    return variable.normal_score if score < 0.8 * raw else variable.raw


def _residual_features(
    variable: Variable, target: Floats, projection: Projection, design: Design
) -> tuple[Floats, Floats]:
    """The whitened residuals of the variable's linear term, and of its polynomials. For a continuous variable those are
    polynomials of its residual, which depend far less on what is given than those of its value."""
    trend = design.whitened(projection.residuals(target), _EXACT)
    if variable.nominal or not trend.size:
        return trend, trend[:, :0]
    if not variable.is_discrete and variable.frequencies.max() < 0.2:
        variable = Variable(trend[:, 0].round(9), design.share)
        trend = design.standardised(projection.residuals(variable.normal_score))
    curves = projection.residuals(variable.polynomials(2 if design.units < 400 else 4))
    curves = curves - trend @ ((trend.T * design.share) @ curves)
    return trend, curves[:, design.share @ curves**2 > _EXACT]


def _orthogonalised(whitened: Floats, features: Floats, design: Design) -> Floats:
    """The features made orthogonal to some that are `whitened` already, and then whitened themselves."""
    explained = whitened @ ((whitened.T * design.share) @ features)
    return design.whitened(features - design.share @ features - explained, _EXACT)


def _as_counts(variables: Sequence[Variable], design: Design) -> tuple[list[Variable], Design]:
    """Discrete rows as a table of counts, which gives the same result sooner."""
    if design.starts is not None or np.ptp(design.survey) or not all(variable.is_discrete for variable in variables):
        return list(variables), design
    cells = cells_of((variable.index for variable in variables), len(design.counts))
    counts = np.bincount(cells, design.counts).astype(float)
    row = np.empty(len(counts), dtype=int)
    row[cells] = np.arange(len(cells))
    design = Design(counts, np.ones(len(counts)), None)
    merged = [Variable(column.distinct[column.index[row]], design.share, column.nominal) for column in variables]
    return merged, design


def _subsample(table: Table, rows: Indices) -> Indices:
    """About MAX_ROWS of the rows, in whole clusters. With more, a test would see the basis's own error."""
    if len(rows) <= MAX_ROWS:
        return rows
    units = rows if table.clusters is None else np.unique(table.clusters[rows], return_inverse=True)[1]
    share = max(MAX_ROWS / len(rows), 200 / (units.max() + 1))
    return rows[np.random.default_rng(0).random(units.max() + 1)[units] < share]
