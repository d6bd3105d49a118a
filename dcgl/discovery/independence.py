"""Conditional independence tests for the searches, on data that may hold experiments."""

from dataclasses import replace

import numpy as np

from dcgl.discovery.data import SearchData
from dcgl.discovery.graphs import Adjacency, Parents, pairs
from dcgl.model.domains import BINARY
from dcgl.stats.conditional import IndependenceTests
from dcgl.stats.multiplicity import sidak

MIN_ROWS = 30
"""The fewest rows in which an experiment that shows no effect counts as evidence of none."""
_REGIME = "`regime`"
"""No column can have this name."""


class RegimeTests:
    """An experiment makes no new dependence within its own rows, so each regime is tested apart."""

    def __init__(self, sample: SearchData) -> None:
        self.sample, table = sample, sample.table
        sets, regime = sample.regimes
        self._rows = [(regime == number) & (table.counts > 0) for number in range(len(sets))]
        self._tests = [IndependenceTests(table, table.domains, rows) for rows in self._rows]
        self._screened: dict[tuple[int, int, Parents], float] = {}

    def quick(self, a: int, b: int, given: Parents) -> float:
        """The p-value from partial correlations, combined over the regimes."""
        key = min(a, b), max(a, b), given
        if key not in self._screened:
            self._screened[key] = sidak([tests.screen(*self._named(*key)) for tests in self._tests])
        return self._screened[key]

    def careful(self, a: int, b: int, given: Parents) -> float:
        """The p-value of the generalised covariance measure, combined over the regimes."""
        return sidak([tests.p_value(*self._named(a, b, given)) for tests in self._tests])

    def by_experiment(self, joined: Adjacency, level: float) -> Adjacency:
        """The arrows that experiments show: a causes its neighbour b if b moves when a is set, and else b causes a.

        As a local heuristic against wrong arrows, a p-value within a factor of 10 of the level decides nothing.
        """
        sample, arrows = self.sample, np.zeros_like(joined)
        sets, names = sample.regimes[0], sample.names
        observed = next((rows for rows, is_set in zip(self._rows, sets, strict=True) if not is_set.any()), None)
        for a, b in pairs(joined):
            p_values, has_power = [], False
            for is_set, rows, tests in zip(sets, self._rows, self._tests, strict=True):
                if not is_set[a] or is_set[b]:
                    continue
                if not sample.imperfect:
                    p_values.append(tests.p_value(names[a], names[b]))
                    varies = len(np.unique(sample.table.values[names[a]][rows])) > 1
                    has_power |= varies and rows.sum() >= MIN_ROWS
                if observed is not None and is_set.sum() == 1:
                    values = {names[b]: sample.table.values[names[b]], _REGIME: rows * 1.0}
                    domains = {**sample.table.domains, _REGIME: BINARY}
                    shift = IndependenceTests(replace(sample.table, values=values), domains, rows | observed)
                    p_values.append(shift.p_value(names[b], _REGIME))
            if p_values and sidak(p_values) < level / 10:
                arrows[a, b] = True
            elif has_power and sidak(p_values) > 10 * level:
                arrows[b, a] = True
        return arrows & ~arrows.T

    def _named(self, a: int, b: int, given: Parents) -> tuple[str, str, list[str]]:
        names = self.sample.names
        return names[a], names[b], [names[node] for node in sorted(given)]
