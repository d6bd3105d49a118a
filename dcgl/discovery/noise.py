"""Directions beyond the equivalence class. Curves, and noise that is not Normal, fit only one way round."""

from dataclasses import dataclass, field

import numpy as np

from dcgl.discovery.flexible import Flexible
from dcgl.discovery.graphs import Found, Knowledge, Marks, Parents, essential, extension, meek, members, order_of, pairs
from dcgl.stats.bases import Variable
from dcgl.stats.conditional import dependence
from dcgl.stats.design import Design

LEANING_NATS = 1.0
CLEAR_NATS = 5.0
STANDARD_ERRORS = 2.5
MISFIT_LEVEL = 0.001
MISFIT_STRENGTH = 0.05


@dataclass
class Noise:
    """Sets each open edge of the best graph against the nearest equivalent graph that has it the other way."""

    knowledge: Knowledge
    trusting: bool
    """Whether the form of the noise is taken as true. If not, a lead must be clear, and the winner must fit."""
    _fitting: dict[tuple[int, int, Parents], bool] = field(default_factory=dict)

    def oriented(self, dag: Marks, score: Flexible) -> Found:
        marks, order, total = essential(dag, self.knowledge), order_of(dag), score.total(dag)
        discrete = np.array([each.discrete for each in score.sample.columns])
        settled, leaning = np.zeros_like(dag), np.zeros_like(dag)
        for a, b in pairs(dag & marks.T & ~discrete & ~discrete[:, None]):
            turned = marks.copy()
            turned[a, b] = False
            rival = extension(meek(turned), order)
            # A discrete column can be fitted either way round, so a lead that rests on one shows only a lack of fit.
            if rival is None or (discrete & (rival != dag).any(0)).any():
                continue
            lead = total - score.total(rival)
            leaning[a, b] = lead > LEANING_NATS
            is_clear = lead > max(CLEAR_NATS, STANDARD_ERRORS * score.standard_error(dag, rival))
            settled[a, b] = leaning[a, b] if self.trusting else is_clear and self._fits(a, b, dag, score)
        final = essential(dag, self.knowledge, settled)
        return Found(final, by_noise=marks.T & ~final.T & final, leaning=leaning & final.T)

    def _fits(self, a: int, b: int, dag: Marks, score: Flexible) -> bool:
        """Whether b's noise is independent of a, as the mechanism says."""
        key = a, b, members(dag[:, b])
        if key not in self._fitting:
            noise, table = score.noise(b, key[2]), score.sample.table
            rows = ~np.isnan(noise)
            if not rows.any():
                return False
            design = Design(table.counts[rows], table.survey[rows], None)
            variables = [Variable(each[rows], design.share) for each in (noise, score.sample.columns[a].values)]
            found = dependence(variables, design)
            self._fitting[key] = found.p_value > MISFIT_LEVEL or found.strength < MISFIT_STRENGTH
        return self._fitting[key]
