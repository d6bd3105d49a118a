"""Runs the method that was chosen, and says how to repeat it on a bootstrap resample."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import cast

from dcgl.discovery import auto
from dcgl.discovery.additive_noise import NoiseOrienter
from dcgl.discovery.boss import boss
from dcgl.discovery.data import SearchData
from dcgl.discovery.fci import fci
from dcgl.discovery.flexible import FlexibleScore
from dcgl.discovery.gaussian import GaussianScore
from dcgl.discovery.graphs import Adjacency, Knowledge, LearnedGraph, cpdag
from dcgl.discovery.greedy import PATIENCE, ges, hill_climb
from dcgl.discovery.independence import RegimeTests
from dcgl.discovery.notears import notears, pruned, strongest
from dcgl.discovery.options import SearchOptions
from dcgl.discovery.pc import Skeleton, pc
from dcgl.discovery.scores import Criterion, DiscreteScore, Score
from dcgl.parallel import Progress

MAX_CONDITIONING = 5
"""The most nodes that a test is given, unless the user says."""

Bootstrap = Callable[[int], LearnedGraph]
"""Takes the number of a resample. It can be pickled."""


def search(
    sample: SearchData, knowledge: Knowledge, options: SearchOptions, progress: Progress
) -> tuple[LearnedGraph, Bootstrap]:
    """The graph that the chosen method learns, and the function that learns it again from a resample."""
    if options.method in ("auto", "anm", "lsnm"):
        return _auto(sample, knowledge, options, progress)
    if options.score in ("flexible", "heldout"):
        return _among_candidates(sample, knowledge, options, progress)
    return _run(sample, knowledge, options, progress), partial(_bootstrap_afresh, sample, knowledge, options)


def _auto(
    sample: SearchData, knowledge: Knowledge, options: SearchOptions, progress: Progress
) -> tuple[LearnedGraph, Bootstrap]:
    initial = auto.quick_search(sample, knowledge, options.resamples, options.method != "anm", progress)
    if initial.is_parametric and options.method == "auto":
        return LearnedGraph(cpdag(initial.dag, knowledge)), partial(_bootstrap_boss, sample, knowledge, initial.dag)
    dag = auto.refined(initial, knowledge, progress)
    orienter = NoiseOrienter(knowledge, assumes_model=options.method != "auto")
    bootstrap = partial(_bootstrap_reweighted, initial.score, knowledge, dag, orienter)
    return orienter.oriented(dag, initial.score), bootstrap


def _bootstrap_boss(sample: SearchData, knowledge: Knowledge, start: Adjacency, number: int) -> LearnedGraph:
    score = auto.parametric_score(sample.resampled(number))
    return LearnedGraph(cpdag(boss(score, auto.nearby(start, knowledge), start), knowledge))


def _bootstrap_reweighted(
    score: FlexibleScore, knowledge: Knowledge, start: Adjacency, orienter: NoiseOrienter | None, number: int
) -> LearnedGraph:
    score = score.resampled(number)
    dag = hill_climb(score, knowledge, start, patience=2)
    return orienter.oriented(dag, score) if orienter else LearnedGraph(cpdag(dag, knowledge))


def _among_candidates(
    sample: SearchData, knowledge: Knowledge, options: SearchOptions, progress: Progress
) -> tuple[LearnedGraph, Bootstrap]:
    """For the scores that take a fit for each set of parents. Only the candidate pairs of the quick stage are tried."""
    initial = auto.quick_search(sample, knowledge, options.resamples, True, progress)
    score: Score = initial.score
    if options.score == "heldout":
        from dcgl.discovery.heldout import HeldOutScore

        score = HeldOutScore(sample, initial.score.candidates)
    progress("fitting mechanisms", 0)
    dag = _maximise(score, knowledge, options.method, initial.dag, 0)
    return LearnedGraph(cpdag(dag, knowledge)), partial(_bootstrap_reweighted, initial.score, knowledge, dag, None)


def _maximise(score: Score, knowledge: Knowledge, method: str, start: Adjacency | None, restarts: int) -> Adjacency:
    if method == "boss":
        return boss(score, knowledge, start, restarts)
    if method == "ges":
        return ges(score, knowledge)
    return hill_climb(score, knowledge, start, PATIENCE if start is None else 0)


def _bootstrap_afresh(sample: SearchData, knowledge: Knowledge, options: SearchOptions, number: int) -> LearnedGraph:
    return _run(sample.resampled(number), knowledge, options, None)


def _run(sample: SearchData, knowledge: Knowledge, options: SearchOptions, progress: Progress | None) -> LearnedGraph:
    """One run of a method that starts from nothing. A resample has no progress to show, and is spared the restarts."""
    report = partial(progress or (lambda what, share: None), f"running {options.method}")
    report(0)
    if options.method in ("pc", "fci"):
        tests = RegimeTests(sample)
        limited = replace(knowledge, max_parents=options.max_parents or MAX_CONDITIONING)
        skeleton = Skeleton(limited, tests.quick, options.level, tests.careful)
        known = tests.by_experiment(skeleton.joined, options.level)
        return fci(skeleton, known) if options.method == "fci" else LearnedGraph(pc(skeleton, known))
    if options.method == "notears":
        dag = notears(GaussianScore(sample, sparse=True), knowledge)
    elif options.method in ("grandag", "dcdi"):
        from dcgl.discovery.networks import strengths

        gated = options.method == "dcdi"
        dag = strongest(strengths(sample, knowledge, gated, report), 0.5 if gated else 0.0, knowledge)
        dag = pruned(dag, GaussianScore(sample, nonlinear=True, sparse=True), knowledge)
        score = FlexibleScore(sample, dag | dag.T)
        return NoiseOrienter(knowledge, assumes_model=False).oriented(dag, score)
    else:
        dag = _maximise(_score(sample, options), knowledge, options.method, None, auto.RESTARTS if progress else 0)
    return LearnedGraph(cpdag(dag, knowledge))


def _score(sample: SearchData, options: SearchOptions) -> Score:
    if options.score == "additive":
        return GaussianScore(sample, nonlinear=True, sparse=True)
    kind = DiscreteScore if sample.is_discrete else GaussianScore
    return kind(sample, cast(Criterion, options.score or "bic"))
