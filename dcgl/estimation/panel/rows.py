"""A panel's rows as the estimators read them, and what those return."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from dcgl.arrays import Flags, Floats, Indices
from dcgl.data.adoption import Adoption


@dataclass(frozen=True, eq=False)
class PanelRows:
    """Arrays are [rows], in the adoption's order."""

    adoption: Adoption
    outcome: Floats
    """NaN where it is not known."""
    weight: Floats
    cluster: Indices
    """The independent group that each row is in, numbered from 0."""

    @cached_property
    def clusters(self) -> int:
        return int(self.cluster.max()) + 1

    @cached_property
    def column(self) -> Indices:
        """Each row's place among the periods that occur."""
        return np.searchsorted(self.adoption.periods, np.arange(self.adoption.periods[-1] + 1))[self.adoption.period]

    @cached_property
    def is_nested(self) -> bool:
        """Whether all the rows of a unit are in one cluster, as they are unless the rows are cross-sections."""
        return not np.diff(self.cluster)[np.diff(self.adoption.unit) == 0].any()

    def is_known(self, lead: int = 0) -> Flags:
        """Whether a row shows the untreated outcome, if every treatment is taken to begin `lead` periods early."""
        return self._shows_untreated & (self.adoption.elapsed < -lead)

    @cached_property
    def _shows_untreated(self) -> Flags:
        return self.adoption.is_untreated & ~np.isnan(self.outcome)

    def totals(self, values: Floats, rows: Indices) -> Floats:
        """[clusters]: the sums of a value for each of these rows."""
        return np.bincount(self.cluster[rows], values, self.clusters).astype(float, copy=False)


@dataclass(frozen=True)
class Imputation:
    """The untreated outcomes of some rows, and the uncertainty of their sum under some coefficients."""

    values: Floats
    """[rows]"""
    influence: Floats
    """[clusters]: the influence values of the rows that they are compared with."""
    variances: Floats
    """[clusters]: the variance of each of those, up to a factor, if all rows are equally noisy."""
    errors: Callable[[Flags], Floats]
    """For a mask of the rows, all in one cluster: what their sum would miss by, were that as noisy as untreated ones.
    The miss is the product of this vector with independent standard Normal draws."""
    is_extrapolated: Flags
    """[rows]"""
    bias: float = 0.0
    """A bias that the sum may have, in either direction."""


class Imputer(Protocol):
    def covers(self, rows: Indices) -> Flags:
        """Which of these rows have an earlier row of their own, and others to be compared with."""

    def impute(self, rows: Indices, coefficients: Floats, are_few: bool) -> Imputation:
        """The untreated outcomes of rows that it covers. `are_few` says that `errors` will be used."""
