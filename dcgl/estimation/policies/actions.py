"""The actions among which a policy chooses: a treatment's levels, or a grid of doses."""

from dataclasses import dataclass
from math import ceil, floor, log10

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.model import terms as t
from dcgl.model.arithmetic import encode
from dcgl.model.dates import Date
from dcgl.model.printer import show_level
from dcgl.model.sweeps import GRID_TAIL

# These are set by judgement.
MAX_DOSES = 32
DEGREE = 4
"""The degree of the polynomial that a row's scores are taken to follow along the doses."""


@dataclass(frozen=True)
class Actions:
    levels: tuple[t.Level, ...]
    """The control first."""
    shares: Floats
    """[levels]: the share of the rows that have each, or are nearest to it."""
    projection: Floats
    loadings: Floats
    """A row's gains over the control, times `projection` [levels - 1, terms], are the few numbers that are learned of
    them. Times `loadings` [terms, levels - 1], those give the gains back, smoothed along a dose."""

    @classmethod
    def of(cls, study: Study, treatment: str, control: t.Const | None = None) -> "Actions":
        """Unless the `control` is given it is 0; or, if the data has no such value, the first level or least dose."""
        assert study.table is not None
        domain, values = study.domains[treatment], study.table.values[treatment]
        is_present = ~np.isnan(values)
        levels = _levels(study, treatment, np.unique(values[is_present]), control)
        codes = np.array([*map(encode, levels)])
        ascending = np.sort(codes)
        nearest = codes.argsort()[np.searchsorted(ascending[:-1] + np.diff(ascending) / 2, values[is_present])]
        weights = np.bincount(nearest, study.table.weights[is_present], len(levels))
        shares, identity = weights / weights.sum(), np.eye(len(levels) - 1)
        if domain.nominal or len(levels) <= DEGREE + 2:
            return cls(levels, shares, identity, identity)
        columns = np.polynomial.chebyshev.chebvander(2 * (codes - codes.min()) / np.ptp(codes) - 1, DEGREE)
        if domain.levels or levels[0] == domain.spike:
            # A control that rows have exactly, such as no dose at all, may lie off the curve.
            columns = np.column_stack([columns, np.arange(len(levels)) == 0])
        # A score's variance is about the inverse of its dose's share, so these are weighted least squares.
        roots = np.sqrt(shares.clip(min=1e-3 / len(levels)))[:, None]
        orthonormal = np.linalg.qr(roots * columns)[0][:, 1:]
        curves = orthonormal / roots
        return cls(levels, shares, (orthonormal * roots)[1:], (curves[1:] - curves[0]).T)

    @property
    def codes(self) -> Floats:
        return np.array([*map(encode, self.levels)])


def _levels(study: Study, treatment: str, seen: Floats, control: t.Const | None) -> tuple[t.Level, ...]:
    """The control, and then the other actions. `seen` has the treatment's values, ascending."""
    if len(seen) < 2:
        raise error("policy", study.graph.nodes[treatment].span, f"{treatment} has the same value in every row")
    domain = study.domains[treatment]
    levels = [level for level in domain.levels if encode(level) in seen] or _doses(study, treatment, seen)
    first = control.value if control else 0.0
    if not (first in levels or (not domain.levels and seen[0] <= encode(first) <= seen[-1])):
        if control:
            message = f"the data has no {treatment} of {show_level(first)}, so nothing can be compared with it"
            raise error("policy", control.span, message, "name a value that occurs, as in best(..., control = ...)")
        first = levels[0]
    return first, *(level for level in levels if level != first)


def _doses(study: Study, treatment: str, seen: Floats) -> list[t.Level]:
    """The multiples of a round step within the central 98% of the data."""
    assert study.table is not None
    low, high = study.table.quantiles(study.table.values[treatment], [GRID_TAIL, 1 - GRID_TAIL])
    low, high = (low, high) if low < high else (seen[0], seen[-1])
    least = max((high - low) / MAX_DOSES, float((seen == seen.round()).all()))
    step = min(step for digit in (1, 2, 5, 10) if (step := digit * 10.0 ** floor(log10(least))) >= least)
    kind = Date if study.domains[treatment].date else float
    return [kind(f"{multiple * step:.12g}") for multiple in range(ceil(low / step), floor(high / step) + 1)]
