"""Learns factors: all their means, then all their spreads, then for each the family that is best held out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dcgl.compiler.candidates import Candidate, candidates, frame_of
from dcgl.compiler.conditioners import regress
from dcgl.compiler.encoding import Encoding
from dcgl.compiler.factors import ROLES, Factor, Quality
from dcgl.compiler.records import Records, generator
from dcgl.compiler.regression import Draft, Task
from dcgl.compiler.shapes import Residuals, unrounded
from dcgl.compiler.training import Progress
from dcgl.data.study import Study
from dcgl.diagnostics import error
from dcgl.model.arithmetic import encode
from dcgl.model.options import Options
from dcgl.planner.plan import FactorKey
from dcgl.units import UNITS, Moments, Unit
from dcgl.units.base import Written
from dcgl.units.scores import below

EVIDENCE = 2.0
"""By how many standard errors a later family must win."""
DECISIVE_NATS = 20.0
WORST_ROW = 100.0
"""How many nats under the typical row's a row can count against a family."""
LEAST_MISFIT = 0.04
CHANCE_MISFIT = 1.95
"""Over the root of the number of rows, the Kolmogorov distance that chance passes once in a thousand."""

_Use = tuple[FactorKey, Candidate, str]


@dataclass
class Learner:
    study: Study
    records: Records
    options: dict[FactorKey, Options]
    progress: Progress
    written: dict[FactorKey, Written] = field(default_factory=dict)
    """The parameters that are written out, in each record. Until the spreads are fitted, only their names matter."""
    _drafts: dict[_Use, Draft] = field(default_factory=dict)

    def __post_init__(self) -> None:
        records, study = self.records, self.study
        names = {name for key in self.options for name in key.predictors}
        self.encodings = {
            name: Encoding.of(study.domains[name], records.values[name], records.weight, ranked=True) for name in names
        }
        self.weights, self.candidates = {}, {}
        for key in self.options:
            # Inputs that an experiment sets say nothing of how the others go with them.
            inputs = set(key.predictors) & set(study.graph.inputs) if key.target in study.graph.inputs else ()
            present = records.showing([key.target, *key.regime.free, *inputs], key.predictors, key.regime.held)
            self._require(key, present)
            declared, domain = study.graph.nodes[key.target].distribution, study.domains[key.target]
            self.weights[key] = records.weight * present
            self.candidates[key] = candidates(
                declared, domain, records.values[key.target][present], records.count[present]
            )

    def fit_means(self) -> "Learner":
        tasks: dict[_Use, Task] = {}
        for key, candidate in self._trials():
            value = self.records.values[key.target]
            if moments := UNITS[candidate.base].mean_of(value, self._written(key, candidate)):
                name = f"{moments.loss} {candidate.spike}"
                tasks[key, candidate, "mean"] = self._task(key, name, moments, self._off_spike(key, candidate))
            if candidate.fence:
                moments, name = Moments("squared", value.clamp(*candidate.fence)), f"centre {candidate.spike}"
                tasks[key, candidate, "centre"] = self._task(key, name, moments, self._off_spike(key, candidate))
            if candidate.spike is not None:
                moments = Moments(
                    "class", torch.stack([value != candidate.spike, value == candidate.spike], 1).double()
                )
                tasks[key, candidate, "spike"] = self._task(key, "spike", moments, self.weights[key])
        self._regress(tasks, "means")
        return self

    def mean(self, key: FactorKey) -> Tensor | None:
        """The held-out mean of a node whose family is declared."""
        return self._held_out(key, self.candidates[key][0], "mean")

    def finish(self) -> dict[FactorKey, Factor]:
        tasks: dict[_Use, Task] = {}
        for key, candidate in self._trials():
            value, mean = self.records.values[key.target], self._held_out(key, candidate, "mean")
            if candidate.fence:
                value, mean = value.clamp(*candidate.fence), self._held_out(key, candidate, "centre")
            if moments := UNITS[candidate.base].spread_of(value, mean, self._written(key, candidate)):
                name = f"spread {candidate.base} {candidate.spike} {candidate.fence}"
                tasks[key, candidate, "spread"] = self._task(key, name, moments, self._off_spike(key, candidate), True)
        self._regress(tasks, "spreads")
        return {key: self._choose(key) for key in self.options}

    def _trials(self) -> list[tuple[FactorKey, Candidate]]:
        return [(key, candidate) for key, each in self.candidates.items() for candidate in each]

    def _task(self, key: FactorKey, name: str, moments: Moments, weight: Tensor, is_spread: bool = False) -> Task:
        self._require(key, weight > 0)
        return Task(f"{key} {name}", key.predictors, moments, weight, self.options[key], is_spread)

    def _require(self, key: FactorKey, rows: Tensor) -> None:
        if self.records.count[rows].sum() < self.records.members.folds:
            span = self.study.graph.nodes[key.target].span
            raise error("too-few-rows", span, f"there are too few rows to learn the distribution of {key.target}")

    def _regress(self, tasks: dict[_Use, Task], what: str) -> None:
        """Candidates that ask for the same regression share it."""
        distinct = {task.name: task for task in tasks.values()}
        drafts = regress(
            list(distinct.values()),
            self.encodings,
            self.records,
            lambda _, share: self.progress(f"fitting {what}", share),
        )
        by_name = dict(zip(distinct, drafts, strict=True))
        self._drafts |= {use: by_name[task.name] for use, task in tasks.items()}

    def _held_out(self, key: FactorKey, candidate: Candidate, role: str) -> Tensor | None:
        draft = self._drafts.get((key, candidate, role))
        return None if draft is None else draft.held_out

    def _off_spike(self, key: FactorKey, candidate: Candidate) -> Tensor:
        return self.weights[key] * (
            True if candidate.spike is None else self.records.values[key.target] != candidate.spike
        )

    def _written(self, key: FactorKey, candidate: Candidate) -> Written:
        if candidate.base not in ("Categorical", "Ordinal"):
            return self.written.get(key, {})
        return {"levels": torch.tensor([*map(encode, self.study.domains[key.target].levels)], dtype=torch.float64)}

    def _choose(self, key: FactorKey) -> Factor:
        value, weight = self.records.values[key.target].nan_to_num(), self.weights[key]
        best = None
        for candidate in self.candidates[key]:
            trials = [
                (unit.loglk(value).nan_to_num(-1e6, neginf=-1e6), unit, shape)
                for unit, shape in self._units(key, candidate)
            ]
            loglk, unit, shape = max(trials, key=lambda trial: float(weight @ _floored(trial[0])))
            if best is None or _wins(self.records, _floored(loglk), _floored(best[0]), weight, candidate, best[3]):
                best = loglk, unit, shape, candidate
        assert best is not None
        loglk, unit, shape, candidate = best
        heads = {role: draft.finish() for role in ROLES if (draft := self._drafts.get((key, candidate, role)))}
        levels = self._written(key, candidate).get("levels")
        finite = levels is not None or candidate.base == "Bernoulli"
        quality = Quality(
            float(weight @ loglk / weight.sum()), 0.0 if finite else _misfit(unit, value, weight, self.records)
        )
        return Factor(candidate, heads, levels, shape and (shape[1], shape[0].members(shape[1])), quality)

    def _units(self, key: FactorKey, candidate: Candidate) -> Sequence[tuple[Unit, tuple[Residuals, Tensor] | None]]:
        """The candidate's held-out unit in each record; if it is Empirical, once for each number of knots."""
        mean, centre, spread, spike = (self._held_out(key, candidate, role) for role in ROLES)
        unit = candidate.smooth(mean if centre is None else centre, spread, self._written(key, candidate))
        if not candidate.empirical:
            return [(candidate.wrapped(unit, spike), None)]
        value = self.records.values[key.target]
        if candidate.least is not None:
            value = unrounded(value, generator(self.records.seed, key))
        loc, scale = frame_of(unit)
        residuals = Residuals.of(
            (value - loc) / scale, self._off_spike(key, candidate), self.records, wild=bool(candidate.fence)
        )
        return [
            (candidate.wrapped(residuals.held_out(loc, scale, knots), spike), (residuals, knots))
            for knots in residuals.knot_choices()
        ]


def _floored(loglk: Tensor) -> Tensor:
    """One wild row must not decide how all the others are described."""
    return loglk.clamp(min=float(loglk.median()) - WORST_ROW)


def _wins(
    records: Records, loglk: Tensor, other: Tensor, weight: Tensor, candidate: Candidate, holder: Candidate
) -> bool:
    """Between families of the same size the better wins. A larger one must win by more than chance."""
    larger = _size(candidate) > _size(holder) or holder.base == "Ordinal"
    difference = loglk - other
    total = float(weight @ difference)
    # A few far outliers can carry most of a gain and so most of its standard error: a large total decides as well.
    return total > 0 and (not larger or total > DECISIVE_NATS or records.gain(difference, weight) > EVIDENCE)


def _size(candidate: Candidate) -> int:
    size = {"Poisson": 1, "Exponential": 1, "Ordinal": 3}.get(candidate.base, 2)
    return size + (candidate.empirical or candidate.spike is not None)


def _misfit(unit: Unit, value: Tensor, weight: Tensor, records: Records) -> float:
    low, high = map(below, unit.ranked.scores(value))
    share = weight / weight.sum()
    gaps = [
        float(share @ ((level - low) / (high - low + 1e-12)).clamp(0, 1).nan_to_num()) - level
        for level in torch.linspace(0.025, 0.975, 39).tolist()
    ]
    gap = max(map(abs, gaps))
    return gap if gap > max(LEAST_MISFIT, CHANCE_MISFIT / records.units**0.5) else 0.0
