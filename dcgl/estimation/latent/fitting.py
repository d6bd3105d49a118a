"""Fits each district: linear means first, then varying spreads and networks, each kept if it is better held out."""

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
from dcgl.estimation.learners.base import MIN_ROWS_FOR_FLEXIBLE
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
MAX_POINTS_BY_FOLD, FEW_ROWS = 5 * LONG, 6000
"""A table is long if it has over `LONG` records, or over `FEW_ROWS` with more than `MAX_POINTS_BY_FOLD` quadrature
points in all. One fit, validated on the first fold, then serves all the folds. The 5 is the size of a single latent's
first rule, and `FEW_ROWS` is a judgement."""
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
        is_long = len(self._rows_for(whole)) < len(dataset)
        linear = self._on_folds(whole.at(whole.coefficients.expand(1 if is_long else dataset.members.folds, -1)))
        varying = self._with_spreads(linear, encodings)
        stage = self._with_networks(varying)
        if stage is varying and varying is not linear and self._shortfall(varying) > SHORTFALL:
            # Spreads that stand in for curved means can be so small in places that no network trains from there.
            deep = self._with_networks(linear)
            stage = varying if deep is linear else self._better(varying, deep)
        if stage is not varying:
            # The misfit of linear means can hide how a spread varies.
            stage = self._with_spreads(stage, encodings)
        if stage is not linear:
            whole = stage.by_fold if stage.by_fold.is_deep else stage.by_fold.only(rows.new_zeros(1))
        if stage is not linear or len(rows) < len(dataset):
            whole, converged = self._on_rows(whole, whole.all_rows)
        members = with_replicates(whole)
        # A long table's own rows flatter a fit by next to nothing, and all of them may show a misfit that some do not.
        loglk = _finite(whole.loglk(whole.all_rows)[0]) if is_long else stage.held_out

        quality = Quality(float(dataset.weight @ loglk / dataset.weight.sum()), 0.0)
        for name in district.nodes:
            regressions = members.regressions.items()
            if predictors := {role: fitted.predictor() for (node, role), fitted in regressions if node == name}:
                spec = members.families[name]
                levels = members.levels(name) if spec.base in ("Categorical", "Ordinal") else None
                key = FactorKey(name, predictors_of(graph.nodes[name], graph))
                fit.factors[key] = Factor(spec, predictors, levels, None, quality)
        if district.params:
            fit.params.update(zip(district.params, members.regressions[PARAMS].coefficients[..., 0].T, strict=True))
        share = self.baseline.weight / self.baseline.weight.sum()
        held_out, factorised = float(share @ loglk), float(share @ self.baseline.loglk)
        short = dataset.z_statistic(self.baseline.loglk - loglk, self.baseline.weight) > SHORTFALL
        converged = converged and stage.converged
        fit.districts.append(DistrictFit(district.nodes, held_out, factorised, short, converged, determined))

    def _rows_for(self, candidate: MarginalLikelihood) -> Tensor:
        """The records to which a candidate is fitted. Only the chosen one is fitted to all of a long table."""
        affordable = MAX_POINTS_BY_FOLD // (candidate.rule.size * candidate.combinations)
        return self.dataset.sample(self.dataset.showing([]), min(LONG, max(FEW_ROWS, affordable))).sort().values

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
        """By how many standard errors the baseline is better."""
        return self.dataset.z_statistic(self.baseline.loglk - stage.held_out, self.baseline.weight * stage.is_validated)

    def _is_determined(self, whole: MarginalLikelihood) -> bool:
        """Whether the latents leave no direction flat. A flat `param` is an error, since a query can read it."""
        information = ObservedInformation.of(whole, whole.all_rows, self.dataset.weight[None])
        redundant, unseen = information.flat_directions(whole.ridge < FIXED)
        if self.district.params:
            shares = torch.cat([redundant, unseen], 1).square().sum(1)[whole.places[PARAMS][:, 0]]
            hint = "fix one to a number, or give the latent more children"
            require_determined(self.district.graph, self.district.params, shares, hint)
        return not unseen.numel()


def _finite(loglk: Tensor) -> Tensor:
    """A row that is impossible counts as very unlikely, so that totals can still be compared."""
    return loglk.nan_to_num(-1e6, neginf=-1e6)
