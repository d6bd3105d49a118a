"""MARS with oblique splits: its pieces may also read a few weighted sums of features, in which the target jumps.

`change_planes` finds the sums. A *place* is a predictor's index, and its *span* is the indices of its features.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from math import isnan, nan
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.learners.base import MAX_SAMPLE, MIN_ROWS_FOR_FLEXIBLE, LearnerResult, LearningTask
from dcgl.estimation.learners.change_planes import ChangePlaneSearch, WorkingResiduals
from dcgl.estimation.learners.empirical_bayes import TrainingSample
from dcgl.estimation.learners.expansion import Expansion
from dcgl.estimation.learners.mars import Mars, spline_bases
from dcgl.estimation.learners.racing import race
from dcgl.estimation.learners.term_search import SearchJob, search
from dcgl.nn.bases.ridge import RidgeFunctions
from dcgl.nn.bases.splines import ObliqueSplines, Splines, WeightedSums
from dcgl.nn.chunks import rows_at

# These were set by judgement. Most bound the time.
MAX_ROUNDS = 3
"""How many times planes are looked for, each time in the residuals of the fit with the earlier ones."""
MIN_ROUND_GAIN = 0.005
"""What a round's best plane must gain, in chi-square per row, for there to be another round."""
MAX_NEW_PLANES = 4
"""How many are offered to the search for terms in one round."""
MAX_PAIRED, MAX_READ = 5, 12
"""How many numeric predictors are screened in pairs, and how many predictors a sum may weigh."""
MAX_SPLITS = 2
"""On both sides of how many of a fit's sharp steps planes are looked for apart."""
SAME_PLANE = 0.998
"""Two sums with a greater correlation are taken for one."""


@dataclass(frozen=True)
class ObliqueJob:
    """What the search for one of the sample's fits needs."""

    search: SearchJob
    start: Expansion | None
    """The best fit so far, if there is any."""
    sums: WeightedSums
    """With no weights yet. Its columns are some predictors' values, and then again those on a second scale."""
    pairs: list[tuple[int, int]]
    """The pairs of those predictors that are screened, by their order in `sums`."""
    indices: Tensor
    """[indices, predictors]: weighted sums in which to look for a jump, besides the pairs."""
    splines: list[Splines]
    """The bases that plain MARS has found."""


class Oblique(Mars):
    """The learner of `conditioner = oblique`."""

    can_add_capacity = False

    def is_promising(self, task: LearningTask) -> bool:
        encodings = task.regression.encodings
        return task.is_flexible_mean and sum(not encodings[place].is_binary for place in _summable(task)) > 1

    def fit_task(self, task: LearningTask) -> LearnerResult:
        if not _summable(task):
            return super().fit_task(task)
        return race(self.name, task, self._oblique_job, _search, may_drop_out=task.is_automatic)

    def _oblique_job(self, task: LearningTask, fit: int) -> ObliqueJob:
        job, regression = self._job(task, fit), task.regression
        slopes, splines = job.slopes[1:], spline_bases(task, fit)
        piece_counts = torch.zeros_like(slopes)
        for basis in splines:
            piece_counts += basis.features.bincount(minlength=len(slopes))
        # Features rank by how many spline pieces read them, and then by their linear slopes.
        importance = piece_counts + slopes.abs() / (slopes.abs().max() + 1e-30)
        spans = _summable(task)
        places = sorted(spans, key=lambda place: -float(importance[spans[place]].sum()))[:MAX_READ]
        numbers = [rank for rank, place in enumerate(places) if not regression.encodings[place].is_binary]
        # A jump in a sum gives each of its features a linear slope in proportion to its weight (Brillinger 1982).
        by_feature = torch.cat([(slopes * (piece_counts > 0))[None], *_pursuit_indices(task, fit)])
        by_predictor = torch.stack([by_feature[:, spans[place]].sum(1) for place in places], 1)
        linear_index = torch.zeros_like(by_predictor[:1])
        linear_index[:, numbers] = by_predictor[:1, numbers]
        return ObliqueJob(
            search=job,
            start=task.leader.expansions[fit] if task.candidates else None,
            sums=_two_scales(task, {place: spans[place] for place in places}),
            pairs=list(combinations(numbers[:MAX_PAIRED], 2)),
            indices=torch.cat([linear_index, by_predictor[1:]]),
            splines=splines,
        )


def _pursuit_indices(task: LearningTask, fit: int) -> Iterator[Tensor]:
    """The weights that projection pursuit has found for one of the sample's fits, as [indices, features]."""
    for candidate in task.candidates:
        for basis in candidate.expansions[fit].bases:
            if isinstance(basis, RidgeFunctions):
                zeros = basis.directions.new_zeros(len(basis.directions), task.regression.feature_count)
                yield zeros.index_copy_(1, basis.read, basis.directions).double()


def _summable(task: LearningTask) -> dict[int, range]:
    """The predictors that a sum may weigh: numbers, dates and binary names, but no number that acts as a name.

    Each one's place gives the feature of its value, followed by that of any rank or logarithm.
    """
    regression = task.regression
    return {
        place: span[encoding.value_column :]
        for place, (encoding, span) in enumerate(zip(regression.encodings, regression.spans, strict=True))
        if (not encoding.nominal or encoding.calendar is not None or encoding.is_binary) and span[-1] not in task.labels
    }


def _two_scales(task: LearningTask, spans: dict[int, range]) -> WeightedSums:
    """Sums with no weights yet, which read each of these predictors twice: as its value, and on a second scale.

    That is the logarithm if it is positive, or else any rank, or else the value again. A product of powers, as in many
    a clinical score, is a plane in the logarithms.
    """
    features, origins = task.sample.features, []
    for place, span in spans.items():
        encoding = task.regression.encodings[place]
        # Where the predictor's 0 lies among the standardised values of its feature.
        origin = float(-encoding.centre[encoding.value_column] / encoding.scale[encoding.value_column])
        is_amount = not (encoding.nominal or encoding.calendar is not None or encoding.is_binary)
        origins.append(origin if is_amount and features[:, span[0]].min() > origin + 1e-6 else nan)
    second = [span[-1] if isnan(origin) else span[0] for span, origin in zip(spans.values(), origins, strict=True)]
    read = task.sample.groups.new_tensor([*(span[0] for span in spans.values()), *second])
    return WeightedSums(
        read, features.new_tensor([nan] * len(spans) + origins).float(), features.new_zeros(0, len(read)).float()
    )


def _search(job: ObliqueJob) -> Expansion:
    """Looks for change planes and then afresh for the terms, in turn, for as long as the terms use a new plane
    that gains `MIN_ROUND_GAIN`.

    If the first fit finds no plane to improve on `job.start`, it has no bases, which makes `race` drop the learner.
    """
    sample = job.search.sample.only(job.search.fit, MAX_SAMPLE)
    expansion, splines = job.start or search(job.search), job.splines
    sums = job.sums
    for _ in range(MAX_ROUNDS if job.pairs else 0):
        offered, gain = _with_further_planes(sums, expansion, sample, _sides(splines, sums(sample.features)), job)
        if len(offered.weights) == len(sums.weights):
            break
        richer = search(replace(job.search, sums=offered))
        splines = [basis.splines for basis in richer.bases if isinstance(basis, ObliqueSplines)]
        first_new_input = sample.features.shape[1] + len(sums.weights)
        if not any((basis.features >= first_new_input).any() for basis in splines):
            break
        expansion, sums = richer, offered
        if gain < MIN_ROUND_GAIN * sample.rows:
            break
    return replace(expansion, bases={}) if expansion is job.start and not job.search.fit else expansion


def _sides(splines: list[Splines], inputs: Tensor) -> list[Tensor]:
    """Masks of the rows: all of them, and those on each side of the sharp steps that the most terms have.

    The edge of a corner is only half a plane, and shows best on one side of the corner's other edge.
    """
    sides = [torch.ones_like(inputs[:, 0], dtype=torch.bool)]
    for basis in splines[:1]:
        uses = basis.terms.flatten().bincount(minlength=1 + len(basis.features))[1:] * basis.is_sharp
        for piece in uses.argsort(descending=True, stable=True)[: min(MAX_SPLITS, int(uses.count_nonzero()))]:
            is_above = inputs[:, basis.features[piece]] > basis.shapes[piece, 0]
            sides += [side for side in (is_above, ~is_above) if side.sum() >= MIN_ROWS_FOR_FLEXIBLE]
    return sides


def _with_further_planes(
    sums: WeightedSums, expansion: Expansion, sample: TrainingSample, sides: list[Tensor], job: ObliqueJob
) -> tuple[WeightedSums, float]:
    """The sums, followed by the best new planes that the expansion's residuals show, on either scale and any side.

    Also the chi-square that the best of them gains.
    """
    design, columns = expansion.design(sample.features), sums.columns(sample.features)
    raw, scored = design @ expansion.coefficients[0], []
    columns, covariance = columns - columns.mean(1, keepdim=True), columns.double().cov(correction=0)
    for side in sides:
        rows = side.nonzero()[:, 0]
        working = WorkingResiduals.of(sample.subset(rows), rows_at(design, rows), raw[rows])
        for scale in _scales(covariance):
            indices = pad(job.indices, (0, len(scale) - job.indices.shape[1]))
            on_scale = scale.double() @ covariance @ scale.double().T + 1e-9 * torch.eye(len(scale), device=rows.device)
            planes = ChangePlaneSearch(working, scale @ columns[:, rows], on_scale).planes(job.pairs, indices)
            scored += [(gain, plane.float() @ scale) for gain, plane in planes]
    kept = sums.weights[:0]
    for _, plane in sorted(scored, key=itemgetter(0), reverse=True):
        with_plane = torch.cat([plane[None], kept])
        is_distinct = not len(kept) or (with_plane @ columns).corrcoef()[0, 1:].abs().max() < SAME_PLANE
        if is_distinct and len(kept) < MAX_NEW_PLANES:
            kept = with_plane
    best_gain = max((gain for gain, _ in scored), default=0.0)
    return WeightedSums(sums.read, sums.origins, torch.cat([sums.weights, kept])), best_gain


def _scales(covariance: Tensor) -> list[Tensor]:
    """For each of the two scales, a matrix [searched, columns] that turns the columns into those that a search weighs.

    `covariance` is that of the predictors on the first scale and then on the second. A search weighs those on one
    scale, and then the residuals of the other scale's on them, so that a plane can bend. All have a variance of 1. If
    the scales are the same for every predictor, there is one matrix.
    """
    first, second = covariance.diagonal().clamp(min=1e-12).rsqrt().diag().chunk(2)
    correlations = ((first @ covariance) * second).sum(1, keepdim=True)
    differs = (correlations[:, 0] > 0) & (correlations[:, 0] < 1 - 1e-5)
    scales = []
    for own, other in [(first, second), (second, first)][: 1 + bool(differs.any())]:
        bends = (other - correlations * own) / (1 - correlations**2).sqrt()
        scales.append(torch.cat([own, bends[differs]]).float())
    return scales
