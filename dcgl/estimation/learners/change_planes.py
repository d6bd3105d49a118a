"""Finds a change plane (Fan, Song and Lu 2017): a weighted sum of features along which a fit's residuals jump.

A threshold on the ratio or the difference of two columns is one. Steps in single features can only follow it as a
staircase, and what that misses is the same in every node that the threshold affects, so it biases an effect.

Cuts along many directions are screened, and the best are refined as in smoothed threshold regression: the jump becomes
a logistic curve, which is steepened between Gauss-Newton steps.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.learners.empirical_bayes import TrainingSample
from dcgl.estimation.weighted import symmetric_product, whitening

# These were set by hand, beside simulated surfaces.
ANGLES = 24
"""How many directions are screened in the plane of two columns."""
BINS, REACH = 64, 2.5
"""Into how many bins a direction is divided, within so many standard deviations of its mean."""
WINDOWS = (1, 2, 4)
"""How many bins on each side of a cut are compared."""
MIN_JUMP = 3.8
"""The z statistic from which a cut is followed up."""
STARTS = 3
"""The most cuts that are followed up."""
WIDTHS = [0.1 * 0.8**step for step in range(15)]
"""The scale of the logistic curve that stands for the jump in each Gauss-Newton step, in standard deviations."""
TILT_EVIDENCE = 2.0
"""The z statistic from which a plane is tilted toward a further column."""
MIN_GAIN, WEIGHT_COST = 16.0, 4.0
"""The chi-square that a plane must gain, and what each of its weights adds to that."""
MIN_PROGRESS = 1.0
"""Until it has that gain, what each step must add."""
LEAST_INFORMATION = 1e-12
"""A floor on the information in a jump. For a plane beyond all the rows it underflows to 0, and the gain overflows."""


@dataclass(frozen=True)
class WorkingResiduals:
    """A fit's working weights and residuals of IRLS in some rows, for score tests of further columns."""

    weights: Tensor
    """[rows]: the working weights, over the dispersion."""
    residuals: Tensor
    """[rows]"""
    count: Tensor
    """[rows]: how many of the table's rows each record stands for."""
    design: Tensor
    """[rows, columns] of the fit."""

    @classmethod
    def of(cls, sample: TrainingSample, design: Tensor, raw: Tensor) -> "WorkingResiduals":
        """For a sample with one fit, whose linear predictor is `raw` [rows]."""
        (weights,), (residuals,) = sample.working(raw[None])
        dispersion = sample.dispersion((weights @ residuals**2)[None], design.shape[1])
        return cls((weights / dispersion).float(), residuals.float(), sample.count.float(), design)

    def partialled(self, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For `columns` [any, rows] with the design partialled out: their Gram matrix, their scores, and the sandwich
        variance of the first score."""
        left = columns * self.weights.sqrt()
        left -= left @ self._orthonormal @ self._orthonormal.T
        pearson = self.residuals * self.weights.sqrt()
        variance = ((left[0] * pearson).square() / self.count).sum()
        return (left @ left.T).double(), (left @ pearson).double(), variance

    @cached_property
    def _orthonormal(self) -> Tensor:
        """[rows, rank]: an orthonormal basis for the design times the roots of the weights."""
        weighted = self.design * self.weights.sqrt()[:, None]
        gram = symmetric_product(weighted.T, weighted)
        unit = gram.diagonal().clamp(min=1e-60).rsqrt()
        return (weighted @ (unit[:, None] * whitening(unit[:, None] * gram * unit))).float()


@dataclass(frozen=True)
class ChangePlaneSearch:
    """The search in one fit's residuals. A `plane` is [1 + columns]: an intercept, and the centred columns' weights."""

    working: WorkingResiduals
    columns: Tensor
    """[columns, rows]: what a plane may weigh, each with a mean of 0 and a variance of 1 in the whole sample."""
    covariance: Tensor
    """[columns, columns]: theirs in the whole sample."""

    def planes(self, pairs: list[tuple[int, int]], directions: Tensor) -> list[tuple[float, Tensor]]:
        """The net gain and the weights [columns] of each plane that chance does not explain.

        The search starts from the `pairs` of columns, and from the `directions` [directions, columns]. A plane that
        tilts toward further columns may be cutting the corner between several others, so it is also tried untilted.
        """
        planes = []
        for start in self._screened(pairs, directions):
            gain, weights = self._annealed(start, may_tilt=True)
            planes.append((gain, weights))
            if gain >= MIN_GAIN and weights[start[1:] == 0].any():
                planes.append(self._annealed(start, may_tilt=False))
        return [(gain, weights) for gain, weights in planes if gain >= MIN_GAIN]

    def _screened(self, pairs: list[tuple[int, int]], directions: Tensor) -> list[Tensor]:
        """A few planes, as an intercept and weights, where the residuals on the two sides of a cut differ most."""
        best = []
        # A pair's rotations offer one start between them, and each of the other directions offers one of its own.
        for group in (*map(self._rotations, pairs), *directions[directions.count_nonzero(1) > 1, None]):
            group = group / self._deviation(group)[:, None]
            statistic, place = self._jumps(group).flatten().max(0)
            direction, edge = divmod(int(place), BINS - 1)
            cut = (2 * (edge + 1) / BINS - 1) * REACH
            best.append((float(statistic), pad(group[direction], (1, 0), value=-cut)))
        best.sort(key=lambda start: -start[0])
        return [plane for statistic, plane in best[:STARTS] if statistic > MIN_JUMP]

    def _rotations(self, pair: tuple[int, int]) -> Tensor:
        """[ANGLES - 1, columns]: directions at even angles in the whitened plane of two columns."""
        angles = torch.arange(1, ANGLES, device=self.columns.device).double() * torch.pi / ANGLES
        whiten = torch.linalg.cholesky(self.covariance[[*pair]][:, pair]).inverse()
        directions = angles.new_zeros(len(angles), len(self.columns))
        directions[:, pair] = torch.stack([angles.cos(), angles.sin()], 1) @ whiten
        return directions

    def _jumps(self, directions: Tensor) -> Tensor:
        """[directions, BINS - 1]: at each cut, the z statistic of the difference between the mean residuals in a window
        on either side. It is the greatest over the `WINDOWS`."""
        weights, residuals = self.working.weights, self.working.residuals
        bins = (directions.float() @ self.columns).mul_(BINS / 2 / REACH).add_(BINS / 2).clamp_(0, BINS - 1).long()
        parts = weights, weights * residuals, (weights * residuals) ** 2 / self.working.count
        totals = torch.stack(
            [part.new_zeros(len(bins), BINS).scatter_add_(1, bins, part.expand_as(bins)) for part in parts]
        )
        cumulative, cuts = pad(totals.cumsum(2), (1, 0)), torch.arange(1, BINS, device=bins.device)
        reach = cuts.new_tensor(WINDOWS)[:, None]
        ends = cumulative[..., torch.stack([cuts + side * reach for side in (-1, 0, 1)]).clamp(0, BINS)]
        mass, score, squares = ends.diff(dim=2)  # Each is [directions, 2 sides, windows, cuts].
        share = mass.flip(1) / mass.sum(1, keepdim=True)
        statistics = (share * score).diff(dim=1)[:, 0].abs() / (share**2 * squares).sum(1).sqrt()
        return statistics.nan_to_num(0, 0).amax(1)

    def _annealed(self, plane: Tensor, may_tilt: bool) -> tuple[float, Tensor]:
        """The net gain and the weights of the best plane on the way, as a logistic curve is steepened to a step."""
        inputs = pad(self.columns, (0, 0, 1, 0), value=1.0)
        best_gain, best, earlier_gain = 0.0, plane, -torch.inf
        for width in WIDTHS:
            curve = (plane.float() @ inputs / width).sigmoid()
            gram, score, variance = self.working.partialled(
                torch.cat([curve[None], curve * (1 - curve) / width * inputs])
            )
            weight_count = int(plane[1:].count_nonzero())
            information = max(float(gram[0, 0]), float(variance), LEAST_INFORMATION)
            gain = float(score[0]) ** 2 / information - WEIGHT_COST * weight_count
            if gain > best_gain and weight_count > 1:
                best_gain, best = gain, plane
            plane = self._step(plane, gram, score, width, may_tilt)
            plane = plane / self._deviation(plane[1:])
            if not plane.isfinite().all() or gain < min(MIN_GAIN, earlier_gain + MIN_PROGRESS):
                break
            earlier_gain = gain
        return best_gain, best[1:]

    def _step(self, plane: Tensor, gram: Tensor, score: Tensor, width: float, may_tilt: bool) -> Tensor:
        """The plane after a Gauss-Newton step, with a weight for each column that clearly needs one.

        `gram` and `score` are those of the curve and its derivatives. A prior keeps the move to a few widths.
        """
        jump = score[0] / gram[0, 0]
        information = gram + torch.diag(pad(torch.ones_like(plane), (1, 0)) / (3 * width * jump) ** 2)
        inverse = torch.linalg.inv_ex(information).inverse
        moved = plane + (inverse @ score)[1:] / jump
        is_dropped = moved.abs() * jump.abs() < TILT_EVIDENCE * inverse.diagonal()[1:].sqrt()
        is_dropped |= (plane == 0) & (not may_tilt)
        is_dropped[0] = False
        # The others make up for those that are set to 0, as far as their errors go together.
        covariance = inverse[1:, 1:][:, is_dropped]
        moved = moved - covariance @ torch.linalg.solve_ex(covariance[is_dropped], moved[is_dropped]).result
        return moved * ~is_dropped

    def _deviation(self, directions: Tensor) -> Tensor:
        """From weights [..., columns] to the standard deviation of their sum, [...]."""
        return ((directions @ self.covariance) * directions).sum(-1).sqrt()
