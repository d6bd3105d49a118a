"""The default search: BOSS under quick Gaussian scores, then hill climbing under flexible mechanisms where needed.

The combination and its thresholds are local heuristics. A flexible fit costs too much to try on every pair, so the
quick scores choose the candidates, as in the sparse candidate algorithm (Friedman et al. 1999).
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtri, ndtri

from dcgl.discovery.boss import boss
from dcgl.discovery.data import SearchData
from dcgl.discovery.flexible import FlexibleScore
from dcgl.discovery.gaussian import GaussianScore
from dcgl.discovery.graphs import Adjacency, Knowledge, descendants, members, pairs
from dcgl.discovery.greedy import hill_climb
from dcgl.discovery.independence import RegimeTests
from dcgl.discovery.scores import DiscreteScore, Score
from dcgl.parallel import Progress

RESTARTS = 20
NEAR_MISS = 3.0
"""In nats, by how much a parent may fall short under the quick score and still get a flexible fit."""
RUNNERS_UP = 2
"""How many non-parents of each node get a flexible fit."""
MIN_NONLINEAR_GAIN = 8.0
"""In nats, what one node must gain over a straight line for the table to count as more than linear and Normal."""
WEAK_ARROW_NATS = 0.05
"""An arrow that gains less than this a row may only make up for a mechanism's lack of fit."""
CONFIRMING_LEVEL = 0.02
"""The level of the independence test that a weak arrow must pass."""


@dataclass(frozen=True)
class QuickSearch:
    """The result of the quick stage."""

    dag: Adjacency
    score: FlexibleScore
    """The flexible score, with the candidate pairs."""
    is_parametric: bool
    """Whether the `parametric_score` is enough: the data is all discrete, or linear and Gaussian."""


def quick_search(
    sample: SearchData, knowledge: Knowledge, resamples: int, heteroscedastic: bool, progress: Progress
) -> QuickSearch:
    """BOSS under a linear score, and if that misfits, under additive scores on the raw and the transformed columns."""
    gaussian = GaussianScore(sample, sparse=True)
    report = partial(progress, "searching over orders")
    report(0)
    graphs, quick_scores = [linear := boss(gaussian, knowledge)], [gaussian]
    score = FlexibleScore(sample, linear | linear.T, resamples, heteroscedastic)
    nonlinear = None if sample.is_discrete else GaussianScore(sample, nonlinear=True, sparse=True)
    is_parametric = nonlinear is None or _is_linear_gaussian(linear, score, gaussian, nonlinear)
    if nonlinear and not is_parametric:
        quick_scores.append(nonlinear)
        if any(column.transformed is not column for column in sample.columns):
            transformed = replace(sample, columns=tuple(column.transformed for column in sample.columns))
            quick_scores.append(GaussianScore(transformed, nonlinear=True, sparse=True))
        graphs += [boss(quick, knowledge, linear) for quick in quick_scores[1:]]
    start, quick = max(zip(graphs, quick_scores, strict=True), key=lambda pair: score.total(pair[0]))
    restarts = RESTARTS if is_parametric and not sample.is_discrete else RESTARTS // 2
    start = boss(quick, knowledge, start, restarts, report)
    if sample.is_discrete:
        local = nearby(start | _runners_up(quick, start), knowledge)
        start = boss(parametric_score(sample), local, start, RESTARTS, report)
    candidates = np.logical_or.reduce([start, *graphs[1:], _runners_up(quick, start), _heteroscedastic(score, start)])
    score.candidates = (candidates | candidates.T) & knowledge.allowed.T
    return QuickSearch(start, score, is_parametric)


def parametric_score(sample: SearchData) -> Score:
    """BDeu for a discrete table, and otherwise the linear Gaussian BIC, each with a prior against edges."""
    return DiscreteScore(sample, "bayes", sparse=True) if sample.is_discrete else GaussianScore(sample, sparse=True)


def refined(initial: QuickSearch, knowledge: Knowledge, progress: Progress) -> Adjacency:
    """Hill climbing under the flexible score. A weak arrow that no independence test confirms is then ruled out."""
    dag, score, sample = initial.dag, initial.score, initial.score.sample
    tests = RegimeTests(sample)
    weak_below = min(WEAK_ARROW_NATS * sample.weight.sum(), 150)
    progress("fitting mechanisms", 0)
    dag = hill_climb(score, knowledge, dag, patience=4)
    while True:
        unconfirmed: dict[int, tuple[float, int]] = {}
        for number, (a, b) in enumerate(arrows := pairs(dag & ~knowledge.joined)):
            progress("confirming arrows", number / len(arrows))
            others = members(dag[:, b]) - {a}
            if all(sample.columns[node].discrete for node in (a, b, *others)):
                continue
            gain = score.local(b, others | {a}) - score.local(b, others)
            # Two parents can stand in for each other, so a node loses one at a time.
            is_weakest = gain < min(weak_below, unconfirmed.get(b, (np.inf,))[0])
            if is_weakest and tests.careful(a, b, others) > CONFIRMING_LEVEL:
                unconfirmed[b] = gain, a
        if not unconfirmed:
            return dag
        dag = dag.copy()
        for b, (_, a) in unconfirmed.items():
            dag[a, b] = score.candidates[a, b] = score.candidates[b, a] = False
        dag = hill_climb(score, knowledge, dag, patience=0)


def nearby(dag: Adjacency, knowledge: Knowledge) -> Knowledge:
    """Allows arrows only between nodes that are at most two steps apart."""
    near = (dag | dag.T | np.eye(len(dag), dtype=bool)).astype(np.float32)
    return replace(knowledge, allowed=knowledge.allowed & (near @ near > 0))


def _is_linear_gaussian(dag: Adjacency, score: FlexibleScore, linear: GaussianScore, additive: GaussianScore) -> bool:
    """Whether no node gains from nonlinear effects, or from noise that is heteroscedastic or not Normal."""
    if any(column.discrete or column.spike is not None for column in score.sample.columns):
        return False
    for node, parents in enumerate(map(members, dag.T)):
        gains = additive.gains(node, parents) - linear.gains(node, parents).clip(0)
        if max(gains.max(), score.gain_over_linear(node, parents)) > MIN_NONLINEAR_GAIN:
            return False
    return not _heteroscedastic(score, dag).any()


def _runners_up(score: GaussianScore, dag: Adjacency) -> Adjacency:
    """For each node, the few non-parents that came nearest to being parents."""
    near_misses = np.zeros_like(dag)
    for node in range(len(dag)):
        gains = score.gains(node, members(dag[:, node])) + score.sample.edge_costs[node]
        gains[list(descendants(dag, node))] = -np.inf
        best = np.argsort(-gains)[:RUNNERS_UP]
        near_misses[best[gains[best] > -NEAR_MISS], node] = True
    return near_misses


def _heteroscedastic(score: FlexibleScore, dag: Adjacency) -> Adjacency:
    """The pairs in which one predicts the size of the other's residual, as a pure interaction does. It is a rank form
    of the test of Breusch and Pagan (1979)."""
    sample, dependent = score.sample, np.zeros_like(dag)
    features = [column.bounded[:, :3] for column in sample.columns]
    widths = np.array([block.shape[1] for block in features])
    stacked = np.hstack(features)
    limits = chdtri(widths, 0.01 / sample.size**2)
    for node in range(sample.size):
        sizes = np.abs(score.noise(node, members(dag[:, node])))
        if (known := ~np.isnan(sizes)).sum() > 20 and np.ptp(sizes[known]):
            ranked = np.zeros(len(sizes))
            ranked[known] = ndtri((sizes[known].argsort().argsort() + 0.5) / known.sum())
            excess = np.add.reduceat((ranked @ stacked) ** 2 / known.sum(), widths.cumsum() - widths) - limits
            excess[[*descendants(dag, node), *members(dag[:, node])]] = 0
            best = np.argsort(-excess)[:RUNNERS_UP]
            dependent[best[excess[best] > 0], node] = True
    return dependent
