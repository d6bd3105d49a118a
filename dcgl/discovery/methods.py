"""The methods, each as a search of the rows and a way to repeat it on a bootstrap resample."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from dcgl.discovery import default
from dcgl.discovery.choices import Choices
from dcgl.discovery.climbing import PATIENCE, ges, hill_climb
from dcgl.discovery.fci import fci
from dcgl.discovery.flexible import Flexible
from dcgl.discovery.graphs import Found, Knowledge, Marks, essential
from dcgl.discovery.independence import Tests
from dcgl.discovery.moments import Additive
from dcgl.discovery.noise import Noise
from dcgl.discovery.notears import notears, pruned, strongest
from dcgl.discovery.orders import boss
from dcgl.discovery.pc import Skeleton, pc
from dcgl.discovery.sample import Sample
from dcgl.discovery.scores import Counts, Score
from dcgl.parallel import Progress

DEEPEST_TEST = 5
"""The most nodes that a test is given, unless the user says."""

Again = Callable[[int], Found]
"""Takes the number of a resample. It can be pickled."""


def search(sample: Sample, knowledge: Knowledge, choices: Choices, progress: Progress) -> tuple[Found, Again]:
    if choices.method in ("auto", "anm", "lsnm"):
        return _by_default(sample, knowledge, choices, progress)
    if choices.score in ("flexible", "heldout"):
        return _by_fits(sample, knowledge, choices, progress)
    return _once(sample, knowledge, choices, progress), partial(_anew, sample, knowledge, choices)


def _by_default(sample: Sample, knowledge: Knowledge, choices: Choices, progress: Progress) -> tuple[Found, Again]:
    rough = default.rough_search(sample, knowledge, choices.resamples, choices.method != "anm", progress)
    if rough.is_plain and choices.method == "auto":
        return Found(essential(rough.dag, knowledge)), partial(_plainly, sample, knowledge, rough.dag)
    dag, noise = default.finished(rough, knowledge, progress), Noise(knowledge, trusting=choices.method != "auto")
    return noise.oriented(dag, rough.score), partial(_reweighed, rough.score, knowledge, dag, noise)


def _plainly(sample: Sample, knowledge: Knowledge, start: Marks, number: int) -> Found:
    score = default.plain_score(sample.resampled(number))
    return Found(essential(boss(score, default.nearby(start, knowledge), start), knowledge))


def _reweighed(score: Flexible, knowledge: Knowledge, start: Marks, noise: Noise | None, number: int) -> Found:
    score = score.resampled(number)
    dag = hill_climb(score, knowledge, start, patience=2)
    return noise.oriented(dag, score) if noise else Found(essential(dag, knowledge))


def _by_fits(sample: Sample, knowledge: Knowledge, choices: Choices, progress: Progress) -> tuple[Found, Again]:
    """Each score takes a fit, so only the pairs that a rough search puts forward are tried."""
    rough = default.rough_search(sample, knowledge, choices.resamples, True, progress)
    score: Score = rough.score
    if choices.score == "heldout":
        from dcgl.discovery.heldout import HeldOut

        score = HeldOut(sample, rough.score.candidates)
    progress("fitting mechanisms", 0)
    dag = _searched(score, knowledge, choices.method, rough.dag, 0)
    return Found(essential(dag, knowledge)), partial(_reweighed, rough.score, knowledge, dag, None)


def _searched(score: Score, knowledge: Knowledge, method: str, start: Marks | None, restarts: int) -> Marks:
    if method == "boss":
        return boss(score, knowledge, start, restarts)
    return (
        ges(score, knowledge)
        if method == "ges"
        else hill_climb(score, knowledge, start, PATIENCE if start is None else 0)
    )


def _anew(sample: Sample, knowledge: Knowledge, choices: Choices, number: int) -> Found:
    return _once(sample.resampled(number), knowledge, choices, None)


def _once(sample: Sample, knowledge: Knowledge, choices: Choices, progress: Progress | None) -> Found:
    """A resample has no progress to show, and is spared the restarts."""
    report = partial(progress or (lambda what, share: None), f"running {choices.method}")
    report(0)
    if choices.method in ("pc", "fci"):
        tests, deepest = Tests(sample), replace(knowledge, most_parents=choices.max_parents or DEEPEST_TEST)
        skeleton = Skeleton(deepest, tests.quick, choices.level, tests.careful)
        shown = tests.by_experiment(skeleton.joined, choices.level)
        return fci(skeleton, shown) if choices.method == "fci" else Found(pc(skeleton, shown))
    if choices.method == "notears":
        dag = notears(Additive(sample, sparse=True), knowledge)
    elif choices.method in ("grandag", "dcdi"):
        from dcgl.discovery.networks import strengths

        gated = choices.method == "dcdi"
        dag = strongest(strengths(sample, knowledge, gated, report), 0.5 if gated else 0.0, knowledge)
        dag = pruned(dag, Additive(sample, curved=True, sparse=True), knowledge)
        score = Flexible(sample, dag | dag.T)
        return Noise(knowledge, trusting=False).oriented(dag, score)
    else:
        dag = _searched(_score(sample, choices), knowledge, choices.method, None, default.RESTARTS if progress else 0)
    return Found(essential(dag, knowledge))


def _score(sample: Sample, choices: Choices) -> Score:
    if choices.score == "additive":
        return Additive(sample, curved=True, sparse=True)
    kind = Counts if all(each.discrete for each in sample.columns) else Additive
    return kind(
        sample, "likelihood" if choices.score == "likelihood" else "bayes" if choices.score == "bayes" else "bic"
    )
