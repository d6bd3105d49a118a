"""Calibration of each node's fitted distribution: in held-out rows its probability integral transform (PIT) is uniform.

For a discrete node the PIT is the non-randomised one of Czado, Gneiting and Held (2009).
"""

from dataclasses import replace

import numpy as np
from scipy.special import chdtrc

from dcgl.arrays import Floats
from dcgl.data.study import Study
from dcgl.data.table import Table
from dcgl.diagnose.findings import Calibration
from dcgl.diagnose.predictions import cdf_limits, showing, unit_given
from dcgl.estimation.dataset import distinct_rows
from dcgl.estimation.store import FactorStore
from dcgl.model.censoring import censored_in
from dcgl.planner.plan import FactorKey
from dcgl.planner.planner import Planner
from dcgl.stats.bases import Variable
from dcgl.stats.conditional import IndependenceTests
from dcgl.stats.design import Design, products, whitener
from dcgl.stats.multiplicity import holm

HELD_OUT = 1 / 3
MIN_ROWS = 10
MIN_GAP = 0.05
"""A local threshold. With enough rows any fit is rejected, so a smaller gap is not held against it."""


def calibrations(store: FactorStore, level: float) -> list[Calibration]:
    """Each node's calibration in a third of the rows. The model is fitted again without them, selection included."""
    study, inflation = store.study, 0.0
    assert study.table is not None
    held = study.table
    if any(node.is_learned and not node.is_input for node in study.graph.nodes.values()):
        kept, held = _split(study.table, store.options.seed, bool(store.dataset.cluster_nodes))
        study = replace(study, table=kept)
        inflation = HELD_OUT / (1 - HELD_OUT)
        store = FactorStore(Planner(study), store.options, store.progress)
    keys, results = Planner(study).keys, []
    for name, node in study.graph.nodes.items():
        if node.is_written and node.distribution:
            keys[name] = FactorKey(name, study.graph.ordered(study.graph.sources(node.parents)))
        if name in keys and (result := _calibration(store, keys[name], study, held, inflation * node.is_learned)):
            results.append(result)
    adjusted = holm([result.p_value for result in results])
    rejected = [p < level and result.gap > MIN_GAP for result, p in zip(results, adjusted, strict=True)]
    return [replace(result, rejected=is_poor) for result, is_poor in zip(results, rejected, strict=True)]


def _split(table: Table, seed: int, has_cluster_effects: bool) -> tuple[Table, Table]:
    """The training rows and the held-out rows. Clusters stay whole, unless each has an effect of its own to be learned.

    The split depends neither on the rows' order nor on how equal ones are counted.
    """
    rng = np.random.default_rng([seed, 2])
    if table.clusters is None or has_cluster_effects:
        experiments = [table.set_in[name].astype(float) for name in sorted(table.set_in)]
        columns = [table.values[name] for name in sorted(table.values)]
        first, kind = distinct_rows([*columns, table.survey, *experiments])
        table = table.take(first, np.bincount(kind, table.counts).astype(float))
        held = rng.binomial(table.counts.astype(np.int64), HELD_OUT).astype(float)
    else:
        cluster = np.unique(table.clusters, return_inverse=True)[1]
        held = table.counts * (rng.permutation(cluster.max() + 1) < HELD_OUT * cluster.max())[cluster]
    kept = table.counts - held
    return table.take(np.flatnonzero(kept), kept[kept > 0]), table.take(np.flatnonzero(held), held[held > 0])


def _calibration(
    store: FactorStore, key: FactorKey, study: Study, table: Table, inflation: float
) -> Calibration | None:
    """`inflation` is the share that the fit's own sampling error adds to the variance of the held-out rows' means."""
    names = [key.target, *key.predictors]
    if not set(names) <= table.values.keys() or not len(table.counts):
        return None
    tests = IndependenceTests(table, study.domains, table.observational([key.target, *key.regime.free]))
    variables, design = tests.complete_cases(names)
    if not variables or design.units < MIN_ROWS:
        return None
    table = table.take(tests.rows[showing(table, key.target, key.predictors)[tests.rows]])
    unit = unit_given(store, key, table)
    size = len(table.counts)
    target = variables[0]
    low, high = cdf_limits(store, unit, table.values[key.target], size)
    # The rank of a censored value is anywhere above that of the recorded one.
    is_censored = censored_in(table.values, [key.target])
    low, high = np.where(is_censored, high, low), np.where(is_censored, 1.0, high)
    # What is expected of a row is told by the rank that it would give a middling value.
    middle = target.distinct[np.searchsorted(target.frequencies.cumsum(), 0.5)]
    expected = np.add(*cdf_limits(store, unit, middle, size))
    thirds = _terciles(Variable(expected.round(2), design.share))
    levels = np.linspace(0.05, 0.95, 19)
    under = np.clip((levels - low[:, None]) / (high - low + 1e-12)[:, None], 0, 1)
    groups = np.column_stack([np.ones(size), thirds]) * design.share[:, None]
    curves = (groups / groups.sum(axis=0)).T @ under
    gap = float(np.abs(curves - levels).max())
    central_50, central_90 = np.diff(np.interp([[0.25, 0.75], [0.05, 0.95]], levels, curves[0]))[:, 0].tolist()
    p_value = _smooth_test(low, high, thirds, len(target.distinct), design, 1 + inflation)
    return Calibration(key.target, int(design.counts.sum()), central_50, central_90, gap, p_value, False)


def _terciles(variable: Variable) -> Floats:
    third = (3 * (variable.frequencies.cumsum() - variable.frequencies / 2)).astype(int)[variable.index]
    return (third[:, None] == np.unique(third)).astype(float)


def _smooth_test(low: Floats, high: Floats, thirds: Floats, values: int, design: Design, inflation: float) -> float:
    """The p-value of Neyman's (1937) smooth test that the PIT is uniform, with its mean and spread in each tercile."""
    nodes, weights = np.polynomial.legendre.leggauss(3)
    ranks = (low + high - 1)[:, None] + (high - low)[:, None] * nodes
    degree = int(np.clip(values - 1, 1, 4))
    moments = np.einsum("ind,n->id", np.polynomial.legendre.legvander(ranks, degree)[..., 1:], weights / 2)
    terms = np.hstack([products(moments[:, :2], thirds), moments[:, 2:]])
    totals = design.totals(terms)
    scores = design.share @ terms @ whitener(totals.T @ totals)
    return float(chdtrc(len(scores), scores @ scores / inflation)) if len(scores) else 1.0
