"""Orients edges within an equivalence class, by additive and location-scale noise models.

With nonlinear effects (Hoyer et al. 2009) or noise that is not Normal (Shimizu et al. 2006), such a model
fits in only one direction. The thresholds are local heuristics, which prefer an open edge to a wrong arrow.
"""

from dataclasses import dataclass, field

import numpy as np

from dcgl.discovery.flexible import FlexibleScore
from dcgl.discovery.graphs import (
    Adjacency,
    Knowledge,
    LearnedGraph,
    Parents,
    cpdag,
    dag_extension,
    meek,
    members,
    pairs,
    topological_order,
)
from dcgl.stats.bases import Variable
from dcgl.stats.conditional import dependence
from dcgl.stats.design import Design

LEANING_NATS = 1.0
"""The lead in score at which an open edge is said to lean one way."""
CLEAR_NATS, STANDARD_ERRORS = 5.0, 2.5
"""A lead is clear if it is over both of these."""
MISFIT_LEVEL, MISFIT_STRENGTH = 0.001, 0.05
"""The noise model misfits if a test rejects it at this level, with a canonical correlation over this strength."""


@dataclass
class NoiseOrienter:
    """Compares each undirected edge of the best DAG with the nearest equivalent DAG that has it reversed."""

    knowledge: Knowledge
    assumes_model: bool
    """Whether the form of the noise is taken as true. If not, a lead must be clear, and the winner must fit."""
    _independent: dict[tuple[int, int, Parents], bool] = field(default_factory=dict)

    def oriented(self, dag: Adjacency, score: FlexibleScore) -> LearnedGraph:
        """The DAG's equivalence class, with each edge directed whose likelihood ratio decides it."""
        marks = cpdag(dag, self.knowledge)
        order = topological_order(dag)
        total = score.total(dag)
        discrete = np.array([column.discrete for column in score.sample.columns])
        settled, leaning = np.zeros_like(dag), np.zeros_like(dag)
        for a, b in pairs(dag & marks.T & ~discrete & ~discrete[:, None]):
            flipped = marks.copy()
            flipped[a, b] = False
            alternative = dag_extension(meek(flipped), order)
            # A discrete column can be fitted either way round, so a lead that rests on one shows only a lack of fit.
            if alternative is None or (discrete & (alternative != dag).any(0)).any():
                continue
            lead = total - score.total(alternative)
            leaning[a, b] = lead > LEANING_NATS
            is_clear = lead > max(CLEAR_NATS, STANDARD_ERRORS * score.standard_error(dag, alternative))
            is_decided = leaning[a, b] if self.assumes_model else is_clear
            settled[a, b] = is_decided and (self.assumes_model or self._has_independent_noise(a, b, dag, score))
        final = cpdag(dag, self.knowledge, settled)
        return LearnedGraph(final, by_noise=marks.T & ~final.T & final, leaning=leaning & final.T)

    def _has_independent_noise(self, a: int, b: int, dag: Adjacency, score: FlexibleScore) -> bool:
        """Whether b's residual is independent of a, as the noise model says."""
        key = a, b, members(dag[:, b])
        if key not in self._independent:
            noise, table = score.noise(b, key[2]), score.sample.table
            rows = ~np.isnan(noise)
            if not rows.any():
                return False
            design = Design(table.counts[rows], table.survey[rows], None)
            variables = [Variable(values[rows], design.share) for values in (noise, score.sample.columns[a].values)]
            result = dependence(variables, design)
            self._independent[key] = result.p_value > MISFIT_LEVEL or result.strength < MISFIT_STRENGTH
        return self._independent[key]
