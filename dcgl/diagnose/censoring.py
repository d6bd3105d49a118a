"""A table without censoring, for the tests that need a node's true values."""

from dataclasses import replace

import numpy as np
import torch

from dcgl.data.study import Study
from dcgl.diagnose.predictions import by_row, unit_given
from dcgl.estimation.store import FactorStore
from dcgl.model.censoring import censored_in, indicator_of
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.plan import FactorKey
from dcgl.units.hazard import as_recorded


def with_censored_imputed(store: FactorStore) -> Study:
    """The study with each censored value replaced by a greater one that is drawn from the fit.

    If the graph and the fit are right, the node then has its true distribution, whatever the censoring depends on.
    """
    study, table = store.study, store.study.table
    assert table is not None
    values, size = dict(table.values), len(table.counts)
    for name in (name for name in study.graph.nodes if indicator_of(name) in table.values):
        unit = unit_given(store, store.own_keys.get(name, FactorKey(name, ())), table).ranked
        recorded, indicator = (
            torch.as_tensor(values[column], device=store.device) for column in (name, indicator_of(name))
        )
        chance = uniform([size], generator(store.options.seed, "completed", name), recorded)
        drawn = by_row(unit.sample(as_recorded(unit, indicator).abduct(recorded.nan_to_num(), chance)), size)
        values[name] = np.where(censored_in(values, [name]) & np.isfinite(drawn), drawn, values[name])
        del values[indicator_of(name)]
    return replace(study, table=replace(table, values=values))
