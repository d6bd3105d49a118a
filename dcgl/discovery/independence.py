"""The shared tests of independence, on a sample that may hold experiments."""

from dataclasses import replace

import numpy as np

from dcgl.discovery.graphs import Marks, Parents, pairs
from dcgl.discovery.sample import Sample
from dcgl.model.domains import BINARY
from dcgl.stats.conditional import IndependenceTests
from dcgl.stats.multiplicity import sidak

LEAST_ROWS = 30
_REGIME = "`regime`"
"""No column can have this name."""


class Tests:
    """An experiment makes no new dependence within its own rows, so each regime is tested apart."""

    def __init__(self, sample: Sample) -> None:
        self.sample, table = sample, sample.table
        sets, regime = sample.regimes
        self._rows = [(regime == number) & (table.counts > 0) for number in range(len(sets))]
        self._tests = [IndependenceTests(table, table.domains, rows) for rows in self._rows]
        self._screened: dict[tuple[int, int, Parents], float] = {}

    def quick(self, a: int, b: int, given: Parents) -> float:
        key = min(a, b), max(a, b), given
        if key not in self._screened:
            self._screened[key] = sidak([each.screen(*self._named(*key)) for each in self._tests])
        return self._screened[key]

    def careful(self, a: int, b: int, given: Parents) -> float:
        return sidak([each.p_value(*self._named(a, b, given)) for each in self._tests])

    def by_experiment(self, joined: Marks, level: float) -> Marks:
        """The arrows that experiments show: a causes its neighbour b if b moves when a is set."""
        sample, arrows = self.sample, np.zeros_like(joined)
        sets, names = sample.regimes[0], sample.names
        observed = next((rows for rows, each in zip(self._rows, sets, strict=True) if not each.any()), None)
        for a, b in pairs(joined):
            found, telling = [], False
            for is_set, rows, tests in zip(sets, self._rows, self._tests, strict=True):
                if not is_set[a] or is_set[b]:
                    continue
                if not sample.imperfect:
                    found.append(tests.p_value(names[a], names[b]))
                    varies = len(np.unique(sample.table.values[names[a]][rows])) > 1
                    telling |= varies and rows.sum() >= LEAST_ROWS
                if observed is not None and is_set.sum() == 1:
                    values = {names[b]: sample.table.values[names[b]], _REGIME: rows * 1.0}
                    domains = {**sample.table.domains, _REGIME: BINARY}
                    shift = IndependenceTests(replace(sample.table, values=values), domains, rows | observed)
                    found.append(shift.p_value(names[b], _REGIME))
            if found and sidak(found) < level / 10:
                arrows[a, b] = True
            elif telling and sidak(found) > 10 * level:
                arrows[b, a] = True
        return arrows & ~arrows.T

    def _named(self, a: int, b: int, given: Parents) -> tuple[str, str, list[str]]:
        names = self.sample.names
        return names[a], names[b], [names[each] for each in sorted(given)]
