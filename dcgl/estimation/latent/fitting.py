"""Fits each district: linear means first, then splines, varying spreads and networks, if they are better held out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from dcgl.data.study import Study
from dcgl.diagnostics import listed
from dcgl.estimation.dataset import LONG, Dataset
from dcgl.estimation.latent.baseline import Baseline
from dcgl.estimation.latent.district import District, latent_districts
from dcgl.estimation.latent.information import ObservedInformation
from dcgl.estimation.latent.likelihood import PARAMS, MarginalLikelihood
from dcgl.estimation.latent.networks import trained
from dcgl.estimation.latent.optimisation import maximum_of, with_accurate_quadrature, with_replicates
from dcgl.estimation.latent.start import FIXED, linear_start, oriented, scattered
from dcgl.estimation.learners.base import MAX_ROWS_BY_FOLD, MIN_ROWS_FOR_FLEXIBLE
from dcgl.estimation.learners.regression import SPREAD_RIDGE
from dcgl.estimation.mestimator import Optimum
from dcgl.estimation.parameters import impossible, require_determined
from dcgl.identify.explicit import predictors_of
from dcgl.model.options import Options
from dcgl.nn.encoding import Encoding
from dcgl.nn.factor import Factor, Quality
from dcgl.nn.family import FamilySpec
from dcgl.parallel import Progress
from dcgl.planner.plan import FactorKey

SAMPLE = 1000
"""How many records serve to compare starts and quadrature rules."""
MAX_CANDIDATE_POINTS = 5 * LONG
"""How many quadrature points a candidate may take over all its records, within the limits of `_rows_for`."""
FINE = 0.01
"""The gain, in nats over all the rows, that is not worth another step."""
ROUGH = 0.5
"""What takes the place of `FINE` for a network, and for a fit that is only compared with others."""
ROUGH_PER_RECORD = 3e-4
"""The tolerance of the folds' fits, in nats a record, where that is more. Their likelihoods need be no closer."""
EVIDENCE = 2.0
"""By how many standard errors a richer model must win."""
MATCH = 1.0
"""Within how many standard errors of a linear baseline the linear fit must be, for networks not to be tried."""
SHORTFALL = 3.0
"""By how many standard errors the baseline must win, for the fit of the latents to count as poor."""
CURVE_ERROR = 0.0015
"""The nats a row that splines or a network may lose by approximating a mean, as they did in simulations."""
SPLINE_RIDGE = 0.3
"""On each spline column. It is a judgement, and keeps the fit finite where knots coincide."""
MAX_SPLINE_COLUMNS = 200
"""The most in a district. With more, Newton's method would take longer than networks do."""


@dataclass(frozen=True)
class DistrictFit:
    """How well a district was fitted."""

    nodes: tuple[str, ...]
    """Its latents and observed nodes, in causal order."""
    heldout_loglik: float
    """The held-out log-likelihood of the observed nodes given their parents outside the district, in nats a row where
    none of them is set."""
    factorised_loglik: float
    """The held-out log-likelihood of the baseline, which has no latent, in the same rows."""
    falls_short: bool
    converged: bool
    """Whether the optimisers converged, and a finer quadrature rule changes nothing."""
    determined: bool
    """Whether the data settles the linear fit. If not, other mechanisms are as likely, and intervals leave them out."""


@dataclass(frozen=True)
class LatentFit:
    factors: dict[FactorKey, Factor] = field(default_factory=dict)
    params: dict[str, Tensor] = field(default_factory=dict)
    """[members] for each."""
    districts: list[DistrictFit] = field(default_factory=list)


@dataclass(frozen=True)
class _Stage:
    """A cross-fitted candidate for a district."""

    by_fold: MarginalLikelihood
    """A member without each fold, or on a long table one without the first."""
    held_out: Tensor
    """[records]: the log-likelihood under the member that left each one out, or 0."""
    is_validated: Tensor
    """[records]: 1 where `held_out` has a log-likelihood, and 0 elsewhere."""
    converged: bool
    """Whether any networks stopped improving."""


@torch.no_grad()
def fit_latents(study: Study, dataset: Dataset, options: Options, progress: Progress) -> LatentFit:
    """Fits every district by marginal likelihood. `study` has latents for confounders: see `identify.explicit`."""
    fit = LatentFit()
    for district in latent_districts(study):
        _DistrictFitter(district, dataset, options, progress).add_to(fit)
    return fit


class _DistrictFitter:
    def __init__(self, district: District, dataset: Dataset, options: Options, progress: Progress) -> None:
        self.district, self.dataset, self.options = district, dataset, options
        self.baseline = Baseline.of(district, dataset, options, progress)
        self.progress = partial(progress, f"fitting {listed(district.hidden, 3)}")
        self.sample = dataset.sample(dataset.showing([]), SAMPLE)

    def add_to(self, fit: LatentFit) -> None:
        district, dataset, graph = self.district, self.dataset, self.district.graph
        families = {name: FamilySpec("Normal") for name in district.hidden}
        families |= {
            name: FamilySpec.of(declared)
            for name in district.nodes
            if (declared := graph.nodes[name].distribution) and declared.family != "Input"
        }
        start, encodings = linear_start(district, dataset, self.baseline.families | families)
        self.progress(0.0)
        rows = self._rows_for(start)
        whole, converged = self._on_rows(self._best_start(start), rows)
        whole = oriented(whole)
        determined = self._is_determined(whole)
        # The folds start from one fit, so that they agree on what each latent means.
        is_long = len(dataset) > MAX_ROWS_BY_FOLD
        linear = self._on_folds(whole.at(whole.coefficients.expand(1 if is_long else dataset.members.folds, -1)))
        stage = self._selected(linear, encodings, is_long)
        if stage is not linear:
            whole = stage.by_fold if stage.by_fold.is_deep else stage.by_fold.only(rows.new_zeros(1))
        if stage is not linear or len(rows) < len(dataset):
            whole, converged = self._on_rows(whole, whole.all_rows)
        members = with_replicates(whole)
        if is_long and not whole.is_deep:
            # Akaike's correction stands in for holding rows out, so that all of them can show a misfit.
            optimism = (whole.ridge < FIXED).sum() / dataset.count.sum()
            loglk = _finite(whole.loglk(whole.all_rows)[0]) - optimism
            stage = _Stage(whole, loglk, torch.ones_like(loglk), stage.converged)

        quality = Quality(_mean(stage.held_out, dataset.weight * stage.is_validated), 0.0)
        for name in district.nodes:
            regressions = members.regressions.items()
            if predictors := {role: fitted.predictor() for (node, role), fitted in regressions if node == name}:
                spec = members.families[name]
                levels = members.levels(name) if spec.base in ("Categorical", "Ordinal") else None
                key = FactorKey(name, predictors_of(graph.nodes[name], graph))
                fit.factors[key] = Factor(spec, predictors, levels, None, quality)
        if district.params:
            fit.params.update(zip(district.params, members.regressions[PARAMS].coefficients[..., 0].T, strict=True))
        weight = self.baseline.weight * stage.is_validated
        held_out, factorised = _mean(stage.held_out, weight), _mean(self.baseline.loglk, weight)
        short = self._shortfall(stage) > SHORTFALL
        converged = converged and stage.converged
        fit.districts.append(DistrictFit(district.nodes, held_out, factorised, short, converged, determined))

    def _selected(self, linear: _Stage, encodings: Mapping[str, Encoding], is_long: bool) -> _Stage:
        """The linear fit, with whichever of splines, varying spreads and networks are better on held-out rows."""
        additive = self._with_splines(linear) if is_long else linear
        varying = self._with_spreads(additive, encodings)
        stage = self._with_networks(varying)
        if stage is varying and varying is not additive and self._shortfall(varying) > SHORTFALL:
            # Spreads that stand in for curved means can be so small in places that no network trains from there.
            deep = self._with_networks(additive)
            stage = varying if deep is additive else self._better(varying, deep)
        if stage is not varying:
            # The misfit of linear means can hide how a spread varies.
            stage = self._with_spreads(stage, encodings)
        return stage

    def _rows_for(self, candidate: MarginalLikelihood) -> Tensor:
        """The records to which a candidate is fitted. Only the chosen one is fitted to all of a long table."""
        affordable = MAX_CANDIDATE_POINTS // (candidate.rule.size * candidate.combinations)
        size = min(LONG, max(MAX_ROWS_BY_FOLD, affordable))
        return self.dataset.sample(self.dataset.showing([]), size).sort().values

    def _best_start(self, start: MarginalLikelihood) -> MarginalLikelihood:
        """The best of several local maxima on a sample of the records; of those within a nat, the first."""
        starts = scattered(start)
        optimum = self._maximum(starts, self.sample, ROUGH / 5)
        first = (optimum.value >= optimum.value.max() - 1).int().argmax()
        return starts.at(optimum.point[first, None])

    def _maximum(self, start: MarginalLikelihood, rows: Tensor, tolerance: float) -> Optimum:
        optimum = maximum_of(start, rows, self.dataset.weight.expand(len(start.coefficients), -1), tolerance)
        if not optimum.value.isfinite().any():
            names = self.district.observed
            message = f"no values of the learned parameters were found under which {listed(names)} fit every row"
            raise impossible(self.district.graph.nodes[names[0]].span, message)
        return optimum

    def _on_rows(self, start: MarginalLikelihood, rows: Tensor) -> tuple[MarginalLikelihood, bool]:
        """The fit, made again each time that it turns out to need a finer quadrature rule; and whether it converged."""
        while True:
            optimum = self._maximum(start, rows, ROUGH if start.is_deep else FINE)
            fitted, is_exact = with_accurate_quadrature(start.at(optimum.point), self.sample)
            if fitted.rule == start.rule:
                return fitted, is_exact and bool(optimum.converged.all())
            start = fitted

    def _on_folds(self, start: MarginalLikelihood) -> _Stage:
        rows = self._rows_for(start)
        tolerance = max(ROUGH, ROUGH_PER_RECORD * len(rows))
        weights = self.dataset.training(self.dataset.weight)[: len(start.coefficients)]
        return self._stage(start.at(maximum_of(start, rows, weights, tolerance).point))

    def _with_splines(self, stage: _Stage) -> _Stage:
        """The stage with additive splines in the recorded numbers, if that is better.

        A network smooths a curve by more than a long table's standard error, and its replicates do not show that.
        """
        dataset, regressions = self.dataset, dict(stage.by_fold.regressions)
        per_side = round(0.8 * len(dataset) ** 0.2)  # Knots grow as the fifth root of the rows.
        for (name, role), regression in stage.by_fold.regressions.items():
            numbers = [
                x for x, encoding in regression.encodings.items() if encoding.width == 1 and not encoding.is_binary
            ]
            knots = {x: _knots(dataset.values[x], per_side) for x in numbers if x in self.district.recorded}
            if role == "mean" and knots and self.options.updated(self.district.graph.nodes[name].settings).is_automatic:
                regressions[name, role] = regression.with_splines(knots, SPLINE_RIDGE)
        curved = replace(stage.by_fold, regressions=regressions)
        if not 0 < len(curved.ridge) - len(stage.by_fold.ridge) <= MAX_SPLINE_COLUMNS:
            return stage
        return self._better(stage, self._on_folds(curved))

    def _with_networks(self, stage: _Stage) -> _Stage:
        """The stage with networks, if they are asked for or better. Newton's method finishes any that fall short.

        Several continuous latents take many quadrature points. So the networks first read the recorded parents alone,
        and run once a row. They then train on with the latents too, which they keep if that is better.
        """
        dataset, nodes, regressions = self.dataset, self.district.graph.nodes, stage.by_fold.regressions
        wanted = ("network", "auto") if dataset.count.sum() >= MIN_ROWS_FOR_FLEXIBLE else ("network",)
        options = {
            (name, role): settings
            for (name, role), regression in regressions.items()
            if role in ("mean", "spike") and regression.encodings
            if (settings := self.options.updated(nodes[name].settings)).conditioner in wanted
        }
        optional = all(settings.is_automatic for settings in options.values())
        if not options or (optional and self.baseline.is_linear and self._shortfall(stage) < MATCH):
            return stage
        has_several_latents = optional and stage.by_fold.rule.dimensions > 1
        rich = stage
        for reads in (self.district.recorded, nodes.keys()) if has_several_latents else (nodes.keys(),):
            if reading := {slot: options[slot] for slot in options if regressions[slot].encodings.keys() & reads}:
                candidate = self._stage(*trained(rich.by_fold, reading, frozenset(reads), self.progress))
                rich = self._better(rich, candidate) if optional else candidate
        if rich is stage or self._shortfall(rich) <= SHORTFALL:
            return rich
        return self._better(rich, replace(self._on_folds(rich.by_fold), converged=rich.converged))

    def _with_spreads(self, stage: _Stage, encodings: Mapping[str, Encoding]) -> _Stage:
        """The stage with log spreads that are linear in the recorded parents, if that is better."""
        graph, varying = self.district.graph, {}
        for (name, role), regression in stage.by_fold.regressions.items():
            if role != "spread" or regression.encodings:
                continue
            predictors = {parent: encodings[parent] for parent in predictors_of(graph.nodes[name], graph)}
            if predictors.keys() & self.district.recorded:
                varying[name, role] = regression = regression.reading(predictors, SPREAD_RIDGE)
                for latent in predictors.keys() - self.district.recorded:
                    regression.ridge[regression.columns(latent)] = FIXED
        if not varying:
            return stage
        rich = self._on_folds(replace(stage.by_fold, regressions={**stage.by_fold.regressions, **varying}))
        return self._better(stage, replace(rich, converged=stage.converged))

    def _stage(self, by_fold: MarginalLikelihood, converged: bool = True) -> _Stage:
        by_fold, _ = with_accurate_quadrature(by_fold, self.sample)
        dataset = self.dataset
        validation = dataset.sample(dataset.fold < len(by_fold.coefficients), LONG).sort().values
        held_out, folds = torch.zeros_like(dataset.weight), dataset.fold[validation]
        for fold in folds.unique():
            rows = validation[folds == fold]
            held_out[rows] = _finite(by_fold.only(fold[None]).loglk(rows)[0])
        return _Stage(by_fold, held_out, torch.zeros_like(held_out).index_fill_(0, validation, 1), converged)

    def _better(self, simple: _Stage, rich: _Stage) -> _Stage:
        gain = self.dataset.z_statistic(rich.held_out - simple.held_out, self.dataset.weight * rich.is_validated)
        return rich if gain > EVIDENCE else simple

    def _shortfall(self, stage: _Stage) -> float:
        """By how many standard errors the baseline is better held out, beyond what even a true model would lose.

        That is half a nat in all for each coefficient, by Wilks's theorem, and `CURVE_ERROR` for each curved mean.
        """
        regressions = stage.by_fold.regressions.values()
        coefficients = sum(fit.coefficients.shape[1] * fit.spline_columns.stop for fit in regressions)
        curves = sum(bool(fit.layers or fit.splines) for fit in regressions)
        allowance = coefficients / 2 / self.dataset.count.sum() + curves * CURVE_ERROR
        gaps = self.baseline.loglk - stage.held_out - allowance
        return self.dataset.z_statistic(gaps, self.baseline.weight * stage.is_validated)

    def _is_determined(self, whole: MarginalLikelihood) -> bool:
        """Whether the latents leave no direction flat. A flat `param` is an error, since a query can read it."""
        information = ObservedInformation.of(whole, whole.all_rows, self.dataset.weight[None])
        redundant, unseen = information.flat_directions(whole.ridge < FIXED)
        if self.district.params:
            shares = torch.cat([redundant, unseen], 1).square().sum(1)[whole.places[PARAMS][:, 0]]
            hint = "fix one to a number, or give the latent more children"
            require_determined(self.district.graph, self.district.params, shares, hint)
        return not unseen.numel()


def _knots(values: Tensor, per_side: int) -> Tensor:
    """The median, and so many knots on each side of it, evenly spaced as far as the first and the last percentile."""
    ascending = values[~values.isnan()].sort().values
    low, middle, high = (ascending[len(ascending) * percent // 100] for percent in (1, 50, 99))
    steps = torch.linspace(0, 1, per_side + 1, device=values.device).to(values)
    return torch.cat([low.lerp(middle, steps), middle.lerp(high, steps[1:])])


def _mean(loglk: Tensor, weight: Tensor) -> float:
    return float(weight @ loglk / weight.sum())


def _finite(loglk: Tensor) -> Tensor:
    """A row that is impossible counts as very unlikely, so that totals can still be compared."""
    return loglk.nan_to_num(-1e6, neginf=-1e6)
