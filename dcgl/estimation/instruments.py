"""Instrumental variables: two-stage least squares (2SLS), after the covariates are partialled out of every column.

The confidence set inverts the test of Anderson and Rubin (1949), which holds however weak the instruments are. With
several treatments the others' slopes are profiled out, which gives the subset test of Stock and Wright (2000).
"""

from dataclasses import dataclass
from math import inf, pi

import torch
from scipy.special import chdtri
from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import error, listed
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.mixed_model import absorbed
from dcgl.estimation.learners.selection import regress
from dcgl.estimation.learners.task import Task
from dcgl.estimation.mestimator import solve, with_ridge
from dcgl.estimation.weighted import multiplier_bootstrap, whitening
from dcgl.identify.verdict import REJECTION_LEVEL
from dcgl.model.arithmetic import encode
from dcgl.model.options import Options
from dcgl.nn.chunks import chunks
from dcgl.nn.encoding import Encoding, features, piecewise_linear
from dcgl.parallel import Progress
from dcgl.planner.estimand import Slope
from dcgl.units import Moments

WEAK_BELOW = 10.0
"""The first-stage F statistic under which instruments count as weak: the rule of thumb of Staiger and Stock (1997)."""
_GRID = 20_001
"""How many slopes get a statistic. Near the estimate they are then 0.0002 standard errors apart."""
_STRIDE = 25
"""The Anderson-Rubin statistic takes a solve, so it is computed at one slope in so many, and interpolated between."""


@dataclass(frozen=True)
class SlopeEstimate:
    """One treatment's 2SLS slope, with its Anderson-Rubin statistics."""

    members: Tensor
    """[members]: the estimate once for each fold, and then its one-step bootstrap replicates."""
    first_stage_f: float
    """The first-stage F statistic, robust to heteroscedasticity and to clusters."""
    instruments: int
    """The test's degrees of freedom: the instruments' columns, less one for each other treatment."""
    candidates: Tensor
    """[grid]: slopes from far under the estimate to far over it."""
    statistics: Tensor
    """[grid]: the Anderson-Rubin statistic of each."""
    claim: str
    """In words, what the data contradicts if `is_rejected`."""

    @property
    def is_rejected(self) -> bool:
        """Whether the J test of overidentifying restrictions (Hansen 1982) rejects: no slope suits all instruments."""
        return self.instruments > 1 and float(self.statistics.min()) > chdtri(self.instruments - 1, REJECTION_LEVEL)

    def interval(self, level: float) -> tuple[float, float]:
        """The least interval that holds the Anderson-Rubin confidence set. It has no ends if the set has none."""
        accepted = self.statistics <= max(chdtri(self.instruments, 1 - level), float(self.statistics.min()))
        if accepted[0] or accepted[-1]:
            return -inf, inf
        return float(self.candidates[accepted][0]), float(self.candidates[accepted][-1])


def estimate_slope(slope: Slope, study: Study, dataset: Dataset, options: Options, progress: Progress) -> SlopeEstimate:
    """Estimates a slope from the rows that show all its nodes, and in which nothing upstream of the outcome was set."""
    treatments = (slope.cause, *slope.others)
    weight = dataset.weight * dataset.showing(treatments, [slope.effect, *slope.instruments, *slope.covariates])
    for name in study.graph.ancestors([slope.effect]) & dataset.set_in.keys():
        weight = weight * ~dataset.set_in[name]
    residuals = _partialled_out(slope, study, dataset, weight, options, progress)
    endogenous = residuals[:, : 1 + len(treatments)]
    instruments = residuals[:, 1 + len(treatments) :]
    instruments = instruments @ whitening(instruments.T @ (weight[:, None] * instruments) / weight.sum())
    freedom = instruments.shape[1] - len(slope.others)
    if freedom < 1:
        fault = f"cannot tell {listed(treatments)} apart" if instruments.shape[1] else "does not vary"
        message = f"{listed(slope.instruments)} {fault} once {listed(slope.covariates) or 'its mean'} is allowed for"
        raise error("instrument", slope.span, message, "an instrument must move by itself")

    # Each record's part of the moment conditions: [records, the outcome and then the treatments, instruments].
    scores = (weight[:, None] * instruments)[:, None] * endogenous[:, :, None]
    moments = scores.sum(0)
    covariance = dataset.covariance(scores.flatten(1), weight).view(*moments.shape, *moments.shape)
    lengths = moments[1:].norm(dim=1, keepdim=True)  # So that the treatments' units do not decide the rank.
    solver = torch.linalg.pinv(moments[1:] / (lengths + 1e-300)) / lengths.T
    estimates = moments[0] @ solver
    influence = (scores[:, 0] - estimates @ scores[:, 1:]) @ solver[:, 0]
    replicates = estimates[0] + multiplier_bootstrap(dataset.multipliers, influence)
    members = torch.cat([estimates[0].expand(dataset.members.folds), replicates])

    angles = torch.linspace(-pi / 2 + 1e-6, pi / 2 - 1e-6, _GRID, dtype=weight.dtype, device=weight.device)
    candidates = estimates[0] + (members.std() + 1e-12) * angles.tan()
    identity = torch.eye(len(moments), dtype=weight.dtype, device=weight.device)
    # For each candidate: the outcome less that multiple of the cause, and beside it the other treatments.
    contrasts = identity[1:].repeat(len(candidates[::_STRIDE]), 1, 1)
    contrasts[:, 0] = identity[0] - candidates[::_STRIDE, None] * identity[1]
    batches = chunks(len(contrasts), covariance.numel(), least=1)
    computed = torch.cat([_rank_statistic(contrasts[batch], moments, covariance) for batch in batches])
    statistics = piecewise_linear(angles[::_STRIDE].contiguous(), computed, angles)
    first_stage_f = float(_rank_statistic(identity[None, 1:], moments, covariance)) / freedom
    linearity = listed(f"linear({name} -> {slope.effect})" for name in treatments)
    claim = f"{linearity}, or else that {listed(slope.instruments)} are all instruments,"
    is_exogenous = slope.instruments == (slope.cause,)
    return SlopeEstimate(members, inf if is_exogenous else first_stage_f, freedom, candidates, statistics, claim)


def _partialled_out(
    slope: Slope, study: Study, dataset: Dataset, weight: Tensor, options: Options, progress: Progress
) -> Tensor:
    """[records, columns]: the residuals of the outcome, the treatments and the instruments' features on the covariates.

    They are those of least squares, or cross-fitted ones where a flexible learner predicts better, as in double
    machine learning (Chernozhukov et al. 2018). A name of many levels is absorbed as fixed effects.
    """
    treatments = (slope.cause, *slope.others)
    encodings = {
        name: Encoding.of(study.domains[name], dataset.values[name], weight, ranked=True)
        for name in (slope.cause, *slope.instruments, *slope.covariates)
    }
    for name in slope.instruments:
        study.require_few_levels(name, "an instrument", "use each level's leave-one-out mean of the treatment")
        encodings[name] = encodings[name].one_hot
    groupings = [dataset.values[name] for name in slope.covariates if encodings[name].is_indexed]

    def linear_features(names: tuple[str, ...]) -> Tensor:
        values = [dataset.values[name] for name in names]
        return features(
            [encodings[name].straight for name in names], values, (len(dataset),), dataset.device
        ).nan_to_num()

    def dose(name: str) -> Tensor:
        values, domain = dataset.values[name], study.domains[name]
        return (values == encode(domain.levels[1])).double() if domain.nominal else values

    columns = [dataset.values[slope.effect], *map(dose, treatments), linear_features(slope.instruments)]
    targets = torch.column_stack(columns).nan_to_num()
    design = torch.cat([weight.new_ones(len(dataset), 1), linear_features(slope.covariates).to(weight)], 1)
    root = weight.sqrt()[:, None]
    residuals, design = (absorbed(part, groupings, weight) for part in (targets, design))
    residuals = residuals - design @ (torch.linalg.pinv(design * root, atol=1e-6, rtol=1e-10) @ (residuals * root))
    settings = [study.graph.nodes[name].settings for name in (*treatments, slope.effect)]
    if not slope.covariates or any(options.updated(setting).is_linear for setting in settings):
        return residuals
    flexible = options.updated({"conditioner": "auto"})
    tasks = [
        Task(f"{slope} {index}", slope.covariates, Moments("squared", target), weight, flexible)
        for index, target in enumerate(targets.T)
    ]
    has_transforms = any(encodings[name].transform for name in slope.covariates)
    for index, fit in enumerate(regress(tasks, encodings, dataset, progress)):
        if has_transforms or fit.conditioner != ("linear + levels" if groupings else "linear"):
            residuals[:, index] = absorbed((targets[:, index] - fit.held_out)[:, None], groupings, weight)[:, 0]
    return residuals


def _rank_statistic(contrasts: Tensor, moments: Tensor, covariance: Tensor) -> Tensor:
    """[tests]: the robust Wald statistic for "some combination of the contrasts is uncorrelated with the instruments".

    `contrasts` is [tests, contrasts, columns], `moments` is [columns, instruments], and `covariance` is theirs. The
    combination is that of limited-information maximum likelihood, the one that the instruments explain least.
    """
    noise = contrasts @ torch.einsum("aibi->ab", covariance) @ contrasts.mT
    root = torch.linalg.cholesky(noise + torch.diag_embed(1e-10 * noise.diagonal(dim1=1, dim2=2).abs() + 1e-300))
    standardised = torch.linalg.solve_triangular(root, contrasts, upper=False)
    explained = standardised @ moments
    direction = torch.linalg.eigh(explained @ explained.mT).eigenvectors[:, :, 0]
    combination = torch.einsum("gc,gca->ga", direction, standardised)
    variance = torch.einsum("ga,aibj,gb->gij", combination, covariance, combination)
    ridge = 1e-12 * variance.diagonal(dim1=1, dim2=2).amax(1, keepdim=True).abs() + 1e-300
    score = combination @ moments
    return (score * solve(with_ridge(variance, ridge.expand_as(score)), score[:, None])[:, 0]).sum(1)
