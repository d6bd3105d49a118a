"""Targets the fitted means at the treatments, for the answers that have no influence function, such as one row's.

A fit that is best for prediction shrinks what the data barely shows, and with it part of an effect. So its residuals
are regressed, with no penalty, on each treatment and its propensity. That is the fluctuation step of van der Laan and
Rubin (2006), with the propensity in place of its inverse, which would let a few rows decide (Little and An 2004). The
replicates also get interactions with the treatment, for those that were too weak to be found. They are drawn from a
prior, which is wider for any that the residuals show.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dcgl.data.roles import is_series, time_nodes
from dcgl.estimation.dataset import LONG, Dataset
from dcgl.estimation.factors import rows_of
from dcgl.estimation.glm import Bootstrap, GlmProblem
from dcgl.estimation.hazards import PERIOD, TREND, HazardProblem, events_in
from dcgl.estimation.store import FactorStore
from dcgl.estimation.weighted import quantiles
from dcgl.nn.chunks import RowIndex, chunks, matrix
from dcgl.nn.encoding import Encoding
from dcgl.nn.factor import Factor
from dcgl.nn.fluctuation import Propensity, Strata, TargetedPredictor
from dcgl.nn.hazard import HazardFactor
from dcgl.nn.losses import LOSSES, GammaLoss
from dcgl.nn.members import Members
from dcgl.nn.predictor import ResidualSummary
from dcgl.nn.seeds import generator, normal
from dcgl.planner.plan import FactorKey, Plan
from dcgl.units import Moments

MISSED_VARIANCE = 3.0
"""The prior variance of all the missed interactions together, over the sampling variance of a stratum's mean. It is a
heuristic, set so that the intervals of single units cover in the benchmarks of treatment effects."""
AIC_PENALTY = 2.0
"""How many times its sampling variance is taken off the square of a slope in the residuals: Akaike's threshold."""
MAX_STRATA, KNOTS = 24, 5
"""The most strata of a nominal treatment, and of a numeric one. Set by judgement."""


def targeted_factors(plan: Plan, store: FactorStore) -> dict[FactorKey, Factor]:
    """The plan's factors, each targeted at the assigned nodes that it reads, or else at what those move."""
    factors = store.factors_of(plan)
    moved = store.study.graph.descendants(plan.assigned)
    for key in () if store.latent_districts else factors:
        assigned = tuple(name for name in key.predictors if name in plan.assigned)
        if names := assigned or tuple(name for name in key.predictors if name in moved)[:1]:
            initial = store.resolved(replace(key, mean_only=key not in plan.shaped))
            target = partial(_targeted_factor, initial, names, assigned, store)
            factors[key] = store.once(("targeted", initial, names, assigned), target)
    return factors


def _targeted_factor(key: FactorKey, names: tuple[str, ...], assigned: tuple[str, ...], store: FactorStore) -> Factor:
    """The factor, with a fluctuation added to each predictor that came out of model selection.

    The fluctuation has strata of the predictors `names`, and the propensities of those that are `assigned`.
    """
    factor = store.get(key)
    dataset, predictors, regressions = _regressions(key, factor, store)
    targeted = {}
    for role, (moments, weight) in regressions.items():
        initial = factor.predictor(role)
        if not (initial.residuals and initial.encodings):
            continue
        rows = dataset.sample(weight > 0, LONG)
        sampled = [values[..., rows] for values in predictors]
        positions = map(key.predictors.index, names)
        strata = [_strata(at, initial.encodings[at], sampled[at][0, 0], weight[rows]) for at in positions]
        propensities = [
            propensity for name in assigned if store.has_rows and (propensity := _propensity(name, key, store))
        ]
        # With no coefficients yet, it only gives the fluctuation's columns.
        columns = TargetedPredictor(initial, strata, propensities, weight.new_zeros(1, 1, 1))
        rng = generator(dataset.seed, key, names)
        variances = _prior_variances(columns, initial.residuals, sampled, weight[rows], dataset)
        interactions = normal((dataset.members.size, initial.outputs, len(variances)), rng, weight)
        interactions[: dataset.members.folds] = 0
        width = 1 + sum(block.shape[-1] for block in columns.main_effects([values[..., :1] for values in predictors]))
        main = weight.new_zeros(dataset.members.size, initial.outputs, width)
        if store.has_rows:
            target = initial.output.standardised(moments.target, weight)
            main, raw = _main_effects(columns, initial.residuals, predictors, target, weight, dataset, rng, width)
            variances = variances + _residual_slope_variances(columns, predictors, raw, target, weight, dataset)
        interactions *= variances.sqrt()
        targeted[role] = TargetedPredictor(initial, strata, propensities, torch.cat([main, interactions], 2))
    return factor.with_predictors(targeted) if targeted else factor


def _regressions(
    key: FactorKey, factor: Factor, store: FactorStore
) -> tuple[Dataset, list[Tensor], dict[str, tuple[Moments, Tensor]]]:
    """The records that a factor's means are fitted to, its predictors there, and each mean's target and weights."""
    dataset = store.dataset
    weight = dataset.weight * rows_of(key, store.study, dataset)
    if isinstance(factor, HazardFactor):
        dataset = HazardProblem(key, store.study, dataset, weight, store.options, store.progress).person_periods()
        # Rows that stand in for the data may have more periods than it had.
        periods = [dataset.values[name].clamp(max=len(factor.edges) - 2) for name in (PERIOD, TREND)]
        columns = [*(dataset.values[name] for name in key.predictors), *periods]
        regressions = {"hazard": (events_in(dataset), dataset.weight)}
    else:
        columns = [dataset.values[name] for name in key.predictors]
        means = factor.regressions(dataset.values[key.target], store.study.graph.nodes[key.target].written)
        regressions = {role: (moments, weight * is_used) for role, (moments, is_used) in means.items()}
    return dataset, [column.nan_to_num()[None, None] for column in columns], regressions


def _strata(position: int, encoding: Encoding, values: Tensor, weight: Tensor) -> Strata:
    if encoding.nominal:
        return Strata(position, 0.0, 1.0, min(MAX_STRATA, len(encoding.levels)))
    count = min(KNOTS, max(2, len(encoding.levels) or KNOTS))
    tails = weight.new_tensor([0, 1] if len(encoding.levels) else [0.02, 0.98])
    low, high = quantiles(encoding(values)[:, -1], weight, tails).tolist()
    return Strata(position, low, (high - low) / (count - 1) or 1.0, count)


def _propensity(name: str, key: FactorKey, store: FactorStore) -> Propensity | None:
    """The treatment's own mean if the factor reads all that it does, and else its mean given what the factor reads.

    It leaves out the time of one series. That foretells any treatment that comes in runs, so only the outcome's own
    trend can allow for it.
    """
    graph = store.study.graph
    covariates = set(key.predictors) - graph.descendants([name]) - (time_nodes(graph) if is_series(graph) else set())
    given = store.own_keys.get(name)
    if not (given and covariates.issuperset(given.predictors)):
        # An input's is fitted in full for the check of overlap in any case.
        is_pooled, is_quick = name in store.dataset.set_in, not graph.nodes[name].is_input
        given = FactorKey(name, tuple(sorted(covariates)), rough=True, pooled=is_pooled, quick=is_quick)
    factor = store.get(replace(given, mean_only=True)) if given.predictors else None
    if factor is None or "mean" not in factor.predictors:
        return None
    mean = factor.predictor("mean")
    return Propensity(mean, tuple(map(key.predictors.index, given.predictors))) if mean.encodings else None


def _prior_variances(
    columns: TargetedPredictor, residuals: ResidualSummary, predictors: list[Tensor], weight: Tensor, dataset: Dataset
) -> Tensor:
    """[strata * features]: the prior variances of the interactions that are too weak to show."""
    width = columns.coefficients.shape[1] - 1
    shares = torch.cat([weight @ strata[0, 0].double() / weight.sum() for strata in columns.shares(predictors)])
    variances = (
        residuals.variance * MISSED_VARIANCE / width / shares.clamp(min=max(1 / dataset.units, 0.1 / len(shares)))
    )
    return variances.repeat_interleave(width)


def _residual_slope_variances(
    columns: TargetedPredictor, predictors: list[Tensor], raw: Tensor, target: Tensor, weight: Tensor, dataset: Dataset
) -> Tensor:
    """[outputs, strata * features]: the square of each slope that a stratum's residuals show, beyond chance.

    Model selection leaves out an interaction unless it stands out from all the others that it has tried. `raw` and
    `target` are [records, outputs].
    """
    gradient, hessian = columns.output.loss.derivatives(raw, target)
    scores, information = (weight[:, None] * part for part in (gradient, hessian))
    by_row = torch.stack([scores, information, scores**2 / dataset.count[:, None]]).mT
    moments = weight.new_zeros(())
    for rows in chunks(len(dataset), 3 * columns.coefficients.shape[1]):
        values = [column[..., rows] for column in predictors]
        shares = torch.cat(columns.shares(values), -1)[0, 0].T.double()
        inputs = columns.interacting(values)[0, 0]
        powers = torch.cat([torch.ones_like(inputs[:, :1]), inputs, inputs**2], 1)
        moments = moments + (by_row[:, :, None, rows] * torch.stack([shares, shares, shares**2])[:, None]) @ powers
    # The first axis of each runs over the score, the information and the squared score.
    features = moments.shape[-1] // 2
    totals, sums, squares = moments.split([1, features, features], -1)
    centre = sums[1] / totals[1]
    score = sums[0] - centre * totals[0]
    precision, variance = squares[1:] - 2 * centre * sums[1:] + centre**2 * totals[1:]
    shown = ((score**2 - AIC_PENALTY * variance) / precision**2).nan_to_num(0, 0, 0).clamp(0, 1)
    return (shown * (precision > 1e-6 * totals[1])).flatten(1)


def _main_effects(
    columns: TargetedPredictor,
    residuals: ResidualSummary,
    predictors: list[Tensor],
    target: Tensor,
    weight: Tensor,
    dataset: Dataset,
    rng: torch.Generator,
    width: int,
) -> tuple[Tensor, Tensor]:
    """The fluctuation's coefficients [members, outputs, width], and the raw outputs [records, outputs] with it.

    Each member is fitted to what its own member of the predictor leaves of the standardised `target`.
    """
    initial, members = columns.initial, dataset.members

    def offsets(rows: RowIndex, members: Members = members) -> Tensor:
        return initial.output.confined(initial.raw([values[..., rows] for values in predictors], members)[:, 0])

    def design(rows: RowIndex) -> Tensor:
        blocks = [block[0, 0] for block in columns.main_effects([values[..., rows] for values in predictors])]
        return torch.cat([torch.ones_like(blocks[0][:, :1]), *blocks], 1)

    offset = offsets(slice(None), Members(members.folds if initial.differs_among(members.folds) else 1)).mean(0)
    # Unlike the Gamma loss, the Poisson one makes the residuals add up to 0 in the target's own units.
    loss = LOSSES["count"] if isinstance(initial.output.loss, GammaLoss) else initial.output.loss
    ridge, start = weight.new_full((width,), loss.ridge), weight.new_zeros(initial.outputs, width)
    problem = GlmProblem(matrix(design, len(dataset), width), target, loss, ridge, start, offset)
    solution = problem.solve(weight[None], start[None])
    coefficients = solution.coefficients + problem.moves_under_offsets(solution, weight, offsets, members.size, rng)
    # The residuals of rows that were fitted are smaller than those of new ones, and are scaled up to match.
    fitted = problem.raw(solution.coefficients[0])
    optimism = residuals.deviance * weight.sum() / (weight @ initial.output.loss.deviance(fitted, target) + 1e-300)
    bootstrap = Bootstrap.of(problem, weight, fitted, dataset.multipliers)
    bootstrap = replace(bootstrap, gradients=bootstrap.gradients * optimism.clamp(1, 4).sqrt())
    coefficients[members.folds :] += problem.replicates(
        problem.with_least_information(solution, weight), bootstrap, rng
    )
    return coefficients, fitted
