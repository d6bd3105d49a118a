"""The default search. Quick scores find the graph roughly, and flexible mechanisms finish it where that is needed."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.special import chdtri, ndtri

from dcgl.discovery.climbing import hill_climb
from dcgl.discovery.flexible import Flexible
from dcgl.discovery.graphs import Knowledge, Marks, downstream, members, pairs
from dcgl.discovery.independence import Tests
from dcgl.discovery.moments import Additive
from dcgl.discovery.orders import boss
from dcgl.discovery.sample import Sample
from dcgl.discovery.scores import Counts, Score
from dcgl.parallel import Progress

RESTARTS = 20
NEAR_MISS = 3.0
"""In nats, by how much a parent may fall short under the quick score and still get a flexible fit."""
RUNNERS_UP = 2
WORTH_FLEXIBILITY = 8.0
"""In nats, what one node must gain over a straight line for the table to count as more than linear and Normal."""
DOUBTFUL_NATS = 0.05
"""An arrow that gains less than this a row may only make up for a mechanism's lack of fit."""
CONFIRMING_LEVEL = 0.02


@dataclass(frozen=True)
class Rough:
    dag: Marks
    score: Flexible
    """It knows which pairs are worth a fit."""
    is_plain: bool
    """Whether the `plain_score` is enough: tables of counts, or straight lines with Normal noise."""


def rough_search(sample: Sample, knowledge: Knowledge, resamples: int, uneven: bool, progress: Progress) -> Rough:
    straight, report = Additive(sample, sparse=True), partial(progress, "searching over orders")
    report(0)
    graphs, views = [linear := boss(straight, knowledge)], [straight]
    score = Flexible(sample, linear | linear.T, resamples, uneven)
    is_discrete = all(each.discrete for each in sample.columns)
    is_plain = is_discrete or _is_plain(linear, score, straight, curved := Additive(sample, curved=True, sparse=True))
    if not is_plain:
        views.append(curved)
        if any(each.warped is not each for each in sample.columns):
            warped = replace(sample, columns=tuple(each.warped for each in sample.columns))
            views.append(Additive(warped, curved=True, sparse=True))
        graphs += [boss(view, knowledge, linear) for view in views[1:]]
    start, view = max(zip(graphs, views, strict=True), key=lambda pair: score.total(pair[0]))
    start = boss(view, knowledge, start, RESTARTS if is_plain and not is_discrete else RESTARTS // 2, report)
    if is_discrete:
        start = boss(plain_score(sample), nearby(start | _runners_up(view, start), knowledge), start, RESTARTS, report)
    candidates = np.logical_or.reduce([start, *graphs[1:], _runners_up(view, start), _spreading(score, start)])
    score.candidates = (candidates | candidates.T) & knowledge.allowed.T
    return Rough(start, score, is_plain)


def plain_score(sample: Sample) -> Score:
    if all(each.discrete for each in sample.columns):
        return Counts(sample, "bayes", sparse=True)
    return Additive(sample, sparse=True)


def finished(rough: Rough, knowledge: Knowledge, progress: Progress) -> Marks:
    """Climbs the flexible score. A weak arrow that a test of independence does not confirm is then ruled out."""
    dag, score, sample = rough.dag, rough.score, rough.score.sample
    tests, doubtful = Tests(sample), min(DOUBTFUL_NATS * sample.weight.sum(), 150)
    progress("fitting mechanisms", 0)
    dag = hill_climb(score, knowledge, dag, patience=4)
    while True:
        unconfirmed: dict[int, tuple[float, int]] = {}
        for number, (a, b) in enumerate(arrows := pairs(dag & ~knowledge.joined)):
            progress("confirming arrows", number / len(arrows))
            others = members(dag[:, b]) - {a}
            if all(sample.columns[each].discrete for each in (a, b, *others)):
                continue
            gain = score.local(b, others | {a}) - score.local(b, others)
            # Two parents can stand in for each other, so a node loses one at a time.
            if (
                gain < min(doubtful, unconfirmed.get(b, (np.inf,))[0])
                and tests.careful(a, b, others) > CONFIRMING_LEVEL
            ):
                unconfirmed[b] = gain, a
        if not unconfirmed:
            return dag
        dag = dag.copy()
        for b, (_, a) in unconfirmed.items():
            dag[a, b] = score.candidates[a, b] = score.candidates[b, a] = False
        dag = hill_climb(score, knowledge, dag, patience=0)


def nearby(dag: Marks, knowledge: Knowledge) -> Knowledge:
    """Allows arrows only between nodes that are at most two steps apart."""
    near = (dag | dag.T | np.eye(len(dag), dtype=bool)).astype(np.float32)
    return replace(knowledge, allowed=knowledge.allowed & (near @ near > 0))


def _is_plain(dag: Marks, score: Flexible, straight: Additive, curved: Additive) -> bool:
    if any(each.discrete or each.spike is not None for each in score.sample.columns):
        return False
    for node, parents in enumerate(map(members, dag.T)):
        by_curves = curved.gains(node, parents) - straight.gains(node, parents).clip(0)
        if max(by_curves.max(), score.beyond_lines(node, parents)) > WORTH_FLEXIBILITY:
            return False
    return not _spreading(score, dag).any()


def _runners_up(score: Additive, dag: Marks) -> Marks:
    found = np.zeros_like(dag)
    for node in range(len(dag)):
        gains = score.gains(node, members(dag[:, node])) + score.sample.edge_costs[node]
        gains[list(downstream(dag, node))] = -np.inf
        best = np.argsort(-gains)[:RUNNERS_UP]
        found[best[gains[best] > -NEAR_MISS], node] = True
    return found


def _spreading(score: Flexible, dag: Marks) -> Marks:
    """The pairs in which one moves the size of the other's noise, as it does if it acts only through an interaction."""
    sample, found = score.sample, np.zeros_like(dag)
    features = [each.bounded[:, :3] for each in sample.columns]
    widths = np.array([each.shape[1] for each in features])
    stacked, limits = np.hstack(features), chdtri(widths, 0.01 / sample.size**2)
    for node in range(sample.size):
        sizes = np.abs(score.noise(node, members(dag[:, node])))
        if (known := ~np.isnan(sizes)).sum() > 20 and np.ptp(sizes[known]):
            ranked = np.zeros(len(sizes))
            ranked[known] = ndtri((sizes[known].argsort().argsort() + 0.5) / known.sum())
            excess = np.add.reduceat((ranked @ stacked) ** 2 / known.sum(), widths.cumsum() - widths) - limits
            excess[[*downstream(dag, node), *members(dag[:, node])]] = 0
            best = np.argsort(-excess)[:RUNNERS_UP]
            found[best[excess[best] > 0], node] = True
    return found
