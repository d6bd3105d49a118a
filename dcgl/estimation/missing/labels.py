"""Finds the numbers that act as names, as store numbers do. No smooth function of one carries its effects."""

import numpy as np

from dcgl.arrays import Floats
from dcgl.data.study import Study

MIN_LEVELS = 8
"""With fewer levels, hinges can follow each."""
ROUGH_ABOVE = 5.0
"""By how many standard errors the levels' means must be rougher than noise makes them."""
MAX_ROUGHNESS = 9.0
"""The most that one level counts for, so that no outlier, kink or jump decides it."""
_FOURTH_DIFFERENCE = np.array([1, -4, 6, -4, 1])


def label_numbers(study: Study) -> tuple[str, ...]:
    """The discrete numbers from one value of which to the next the mean of a child jumps about."""
    graph, table, domains = study.graph, study.table, study.domains
    assert table is not None
    recorded = [name for name in graph.nodes if name in table.values]
    numeric = {name for name in recorded if not domains[name].nominal or len(domains[name].levels) == 2}
    return tuple(
        name
        for name in recorded
        if domains[name].kind == "discrete" and not domains[name].nominal and not graph.nodes[name].formula
        if any(
            _is_rough(table.values[name], table.values[child], table.counts)
            for child in graph.children[name]
            if child in numeric
        )
    )


def _is_rough(number: Floats, response: Floats, counts: Floats) -> bool:
    """Tests the fourth differences of the response's means, level by level, against the noise within the levels."""
    rows = ~np.isnan(number + response)
    response, counts = response[rows], counts[rows]
    levels, level = np.unique(number[rows], return_inverse=True)
    if not MIN_LEVELS <= len(levels) <= counts.sum() / 2:
        return False
    sizes = np.bincount(level, counts)
    means = np.bincount(level, counts * response) / sizes
    within = np.bincount(level, counts * (response - means[level]) ** 2)
    # The noise may differ from level to level, so each has the greater of its own variance and the pooled one.
    variances = np.maximum(within / np.maximum(sizes - 1, 1), within.sum() / (sizes - 1).sum())
    noises = np.convolve(variances / sizes, _FOURTH_DIFFERENCE**2, "valid") + 1e-12 * means.var() + 1e-300
    squares = np.minimum(np.convolve(means, _FOURTH_DIFFERENCE, "valid") ** 2 / noises, MAX_ROUGHNESS)
    # Under noise alone a square has the variance 2, and its overlap with its neighbours makes that about 5.
    return bool((squares - 1).sum() > ROUGH_ABOVE * (5 * len(squares)) ** 0.5)
