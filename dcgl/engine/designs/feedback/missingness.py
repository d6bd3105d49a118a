"""A test of the assumption that whether a cell is missing depends only on the past.

Each mechanism is learned from its complete rows. Those are not typical if a marker goes unmeasured in the period of a
death, or is measured when a drug is given. So being complete is tested for independence of each later node of the
period, given what came before, by the generalised covariance measure (Shah and Peters 2020).
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from torch import Tensor

from dcgl.estimation.missing.missingness import regress_presence
from dcgl.estimation.store import FactorStore

CRITICAL = 3.9
"""In standard errors: chance goes so far once in 10,000 tests."""


def informatively_missing(needed: Collection[str], store: FactorStore) -> set[str]:
    """The `needed` nodes whose cells are missing in a way that depends on what they cause in the same period."""
    graph, timeline = store.study.graph, store.study.graph.timeline
    assert timeline is not None
    incomplete = (timeline.missing.keys() & needed) - timeline.constant - timeline.unrecorded.keys()
    failing: set[str] = set()
    for later in graph.ordered(graph.descendants(incomplete) & store.dataset.values.keys()):
        causes = graph.ordered(incomplete & graph.ancestors([later]) - {later})
        test = partial(_depends_on, later, causes, store)
        if causes and not graph.nodes[later].formula and store.once(("missingness", later, causes), test, saved=False):
            failing.update(causes)
    return failing


def _depends_on(later: str, causes: tuple[str, ...], store: FactorStore) -> bool:
    """Whether having all the `causes` goes with a `later` node's being high, both outright and given the past."""
    graph, dataset = store.study.graph, store.dataset
    between = graph.descendants(causes) & graph.ancestors([later])
    parents = {parent for name in between for parent in graph.nodes[name].parents}
    past = graph.ordered(parents & dataset.values.keys() - between)
    dataset = replace(dataset, weight=dataset.weight * dataset.showing([later], past))
    is_complete = dataset.showing([], causes)
    is_high = dataset.values[later] > dataset.values[later].nanmean()

    def centred(holds: Tensor) -> Tensor:
        return holds.double() - dataset.weight @ holds.double() / dataset.weight.sum()

    def residuals(holds: Tensor) -> Tensor:
        options = store.options.updated({"conditioner": "splines"})
        fit = regress_presence(later, holds, past, store.study, dataset, options, store.progress)
        return holds.double() - fit.held_out[:, 1]

    products = (of(is_complete) * of(is_high) for of in (centred, residuals))
    return all(abs(dataset.z_statistic(product, dataset.weight)) > CRITICAL for product in products)
