"""The fitted functions that a one-step estimator rests on, each from the model that has not seen the row."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.engine.debiasing.censoring import RARELY_FOLLOWED, FollowUp, InPeriods
from dcgl.engine.debiasing.kernels import Marginal
from dcgl.estimation.dataset import Dataset, distinct_rows
from dcgl.estimation.factors import rows_of
from dcgl.estimation.hazards import HazardProblem
from dcgl.estimation.learners.level_screening import MIN_ROWS_PER_VALUE, has_effects
from dcgl.estimation.missing.missingness import regress_presence
from dcgl.estimation.store import FactorStore
from dcgl.estimation.weighted import centred_scores
from dcgl.identify.formulas import Regime
from dcgl.model.censoring import censored_in, hiding
from dcgl.nn.chunks import chunks
from dcgl.nn.factor import Factor
from dcgl.nn.members import Members
from dcgl.nn.predictor import Predictor
from dcgl.planner.influence.periods import periods_of
from dcgl.planner.influence.plans import Stage, grid_of
from dcgl.planner.plan import FactorKey
from dcgl.units import Unit
from dcgl.units.base import Written
from dcgl.units.ordinal import Ordinal
from dcgl.units.scores import below


class Binned(Factor):
    """A numeric factor with each value moved to the nearest of some levels."""

    def __init__(self, factor: Factor, grid: Tensor) -> None:
        super().__init__(*factor.arguments)
        self.grid = grid

    def forward(self, predictors: Sequence[Tensor], written: Written, members: Members) -> Ordinal:
        unit = super().forward(predictors, written, members).ranked
        edges = ((self.grid[1:] + self.grid[:-1]) / 2).view(-1, 1, 1, 1)
        cumulative = torch.stack(
            [below(unit.scores(edge)[1]) for edge in [*edges, edges.new_full((1, 1, 1), torch.inf)]], -1
        )
        cumulative[..., -1] = 1
        return Ordinal(self.grid, pad(cumulative, (1, 0)).diff().clamp(min=0))


@dataclass(frozen=True)
class Nuisances:
    store: FactorStore
    dataset: Dataset
    named: Collection[str] = ()
    """The nodes that the measure names."""
    means: Collection[FactorKey] = ()
    """The factors of which only the mean is read."""
    high_capacity: Collection[FactorKey] = ()
    """The factors that are fitted with more capacity than usual."""
    fixed_capacity: Collection[FactorKey] = ()
    """The factors that are fitted without the capacity that the learners would add on their own."""
    among: Tensor | bool = True
    """The records to work on."""
    rule_offset: int | None = None
    """Which rule of a policy a record gets: at 0 the one that has not seen its fold; at None that of all the rows."""
    _memo: dict[Any, Any] = field(default_factory=dict, init=False)

    @cached_property
    def folds(self) -> list[Tensor]:
        """The records of each fold."""
        return [
            ((self.dataset.fold == fold) & self.among).nonzero()[:, 0] for fold in range(self.dataset.members.folds)
        ]

    def factor(self, key: FactorKey, fold: int) -> Factor:
        return self.store.cross_fit(self._fitted(key)).without(fold)

    def rule_fold(self, fold: int) -> int | None:
        return None if self.rule_offset is None else (fold + self.rule_offset) % len(self.folds)

    def with_next_rules(self) -> "Nuisances":
        """These nuisances, with the next fold's policy rule for each fold."""
        rotated = replace(self, rule_offset=1)
        rotated._memo.update(self._memo)
        return rotated

    def is_grown(self, key: FactorKey) -> bool:
        return self.store.get(self._fitted(key)).is_grown

    def binned(self, key: FactorKey, fold: int) -> Binned:
        grid = self.once(("grid", key.target), lambda: grid_of(self.store.study, key.target))
        return Binned(self.factor(key, fold), self.dataset.weight.new_tensor(grid))

    def in_periods(self, key: FactorKey, fold: int, points: int = 1) -> InPeriods:
        periods, like = periods_of(self.store.study, key.target), self.dataset.weight
        return InPeriods(self.factor(key, fold), like.new_tensor(periods.ends), like.new_tensor(periods.values), points)

    def follow_up(self, key: FactorKey) -> FollowUp:
        """How long the records of a censored node are followed, given its factor."""
        return self.once(("follow-up", key), partial(self._follow_up, key))

    def marginal(self, name: str, stage: Stage | None = None) -> Marginal:
        """A node's distribution over all the rows, or over those of a stage's experiment."""

        def marginal() -> Marginal:
            domain = self.store.study.domains[name]
            return Marginal.of(name, domain, self.dataset, self._in_regime(stage), self._is_smooth(name))

        return self.once((name, stage.regime if stage else Regime()), marginal)

    def weights(self, stage: Stage) -> Tensor:
        """[records]: a stage's stabilised inverse probability weights; 0 where a record lacks its cells or regime.

        Extreme propensities are truncated at 5 / (√n log n) (Gruber et al. 2022), with n the rows that have the value.
        """
        dataset, in_regime = self.dataset, self._in_regime(stage)
        is_shown = reduce(torch.logical_and, map(self._is_recorded, stage.plan.cells), in_regime)
        of_regime, least = self._chance_of_regime(stage.regime, in_regime)
        weights = is_shown / of_regime.clamp(min=least)
        for name in stage.nodes:
            if not (is_recorded := self._is_recorded(name)).all():
                chance = self.once(("recorded", name, stage.history), partial(self._recorded, name, stage.history))
                weights = weights / chance.clamp(min=truncation(dataset.count @ is_recorded.double()) * chance.mean())
        for treatment in stage.treatments:
            weights = weights / self.once(treatment.propensity, partial(self._propensity, treatment.propensity, stage))
        return weights.nan_to_num(0, 0)

    def share_outside_regime(self, stage: Stage) -> Tensor:
        """The share of the rows that had next to no chance of being in a stage's regime, as under a rule of entry."""
        chance, least = self._chance_of_regime(stage.regime, self._in_regime(stage))
        return (self.dataset.weight * (chance < least)).sum() / self.dataset.weight.sum()

    def loglk(self, key: FactorKey) -> Tensor:
        """[records]: the log-likelihood of each record's own cell."""
        held_out = partial(self._held_out, key, self.factor, lambda unit, cells: unit.loglk(cells))
        return self.store.once(("loglk", self._fitted(key), self.dataset is self.store.dataset), held_out, saved=False)

    def chance(self, key: FactorKey, level: float) -> Tensor:
        """[records]: the probability of one level."""
        if len(self.store.study.domains[key.target].levels) == 2:
            is_own = self.cells(key.target, torch.arange(len(self.dataset), device=self.dataset.device)) == level
            return torch.where(is_own, self.loglk(key).exp(), -self.loglk(key).expm1())
        return self._held_out(key, self.factor, lambda unit, cells: unit.loglk(torch.full_like(cells, level)).exp())

    def ranks(self, key: FactorKey, records: Tensor) -> Tensor:
        """The mid-rank of each of these records' cells in its own distribution."""

        def rank(unit: Unit, cells: Tensor) -> Tensor:
            low, high = unit.ranked.scores(cells)
            return (below(low) + below(high)) / 2

        wanted = torch.zeros_like(self.dataset.fold, dtype=torch.bool).index_fill_(0, records, True)
        ranks = replace(self, among=wanted)._held_out(key, self.factor, rank)[records]
        return torch.where(censored_in(self.dataset.values, [key.target])[records], (ranks + 1) / 2, ranks)

    def groupings(self, stage: Stage) -> set[tuple[str, ...]]:
        """The grouping factors of the random effects in a stage's fits, each as one predictor or a crossed pair.

        Of a propensity only the pairs count. It may give a single number effects just to follow a heap, as at 0.
        """
        pairs = {names for names in self._groupings(stage.propensities) if len(names) > 1}
        return self._groupings(stage.factors) | pairs

    def strata(self, stage: Stage) -> list[tuple[str, ...]]:
        """The `groupings` that confound the stage's arms, and whose levels have several rows."""
        treatments = tuple(treatment.node for treatment in stage.treatments)
        if not (treatments and all(self.store.study.domains[name].levels for name in treatments)):
            return []
        dataset = self.dataset

        def is_stratum(names: tuple[str, ...]) -> bool:
            level = self.groups(names)
            scores = centred_scores(self.groups(treatments)[:, None].double(), dataset.weight)
            repeats = dataset.count.sum() >= MIN_ROWS_PER_VALUE * (level.max() + 1)
            return bool(repeats) and has_effects(level, scores, torch.arange(len(level), device=level.device), dataset)

        untreated = sorted(names for names in self.groupings(stage) if set(names).isdisjoint(treatments))
        return [names for names in untreated if self.once(("stratum", names, treatments), partial(is_stratum, names))]

    def groups(self, names: Iterable[str]) -> Tensor:
        """[records]: which combination of these nodes' values each has, numbered from 0."""
        columns = {name: self.dataset.values[name].cpu().numpy() for name in names}
        numbers = self.once(("groups", *columns), lambda: distinct_rows([*columns.values()])[1])
        return torch.as_tensor(numbers, device=self.dataset.device)

    def once(self, key: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._memo:
            self._memo[key] = compute()
        return self._memo[key]

    def _fitted(self, key: FactorKey) -> FactorKey:
        return replace(
            key,
            high_capacity=key in self.high_capacity,
            fixed_capacity=key in self.fixed_capacity,
            mean_only=key in self.means,
        )

    def _groupings(self, keys: Iterable[FactorKey]) -> set[tuple[str, ...]]:
        factors = self.store.factors_for(map(self._fitted, keys))
        means = ((key, factor.predictor("mean")) for key, factor in factors.items() if "mean" in factor.predictors)
        return {
            tuple(sorted(key.predictors[index] for index in indices))
            for key, mean in means
            for indices in mean.groupings
        }

    def _is_smooth(self, name: str) -> bool:
        """Whether every fit behind the measure is smooth in the node. A date has its weekday, whatever they found."""
        store, graph = self.store, self.store.study.graph
        if store.study.domains[name].date or store.study.domains[name].levels:
            return False
        behind = graph.ancestors(graph.nodes.keys() & self.named)
        readers = [key for target, key in store.own_keys.items() if target in behind and name in key.predictors]
        return all(
            module.is_smooth_in(key.predictors.index(name), is_whole=store.study.domains[name].kind == "discrete")
            for key, factor in store.factors_for(replace(key, mean_only=True) for key in readers).items()
            for module in factor.modules()
            if isinstance(module, Predictor)
        )

    def _in_regime(self, stage: Stage | None) -> Tensor:
        rows = self.dataset.showing([], [], stage.regime.held if stage else ())
        for name in stage.regime.free if stage else ():
            rows &= ~self.dataset.set_in[name]
        return rows

    def _chance_of_regime(self, regime: Regime, in_regime: Tensor) -> tuple[Tensor, Tensor]:
        """The propensity to be among the records `in_regime`, given the complete nodes that no experiment affects; and
        the bound at which it is to be truncated.

        Those who enter an experiment may differ from the others, and every stage must stand for all the rows.
        """
        store, dataset = self.store, self.dataset
        graph, share = store.study.graph, dataset.weight @ in_regime.double() / dataset.weight.sum()
        least = share * truncation(dataset.count @ in_regime.double())
        if in_regime.all() or not store.has_rows:
            return share, least
        unaffected = (graph.nodes.keys() & dataset.values.keys()) - graph.descendants(dataset.set_in)
        given = tuple(sorted(name for name in unaffected if dataset.showing([], [name]).all()))

        def chances() -> Tensor:
            options = store.options.updated({"conditioner": "auto"})
            fit = regress_presence(str(regime), in_regime, given, store.study, dataset, options, store.progress)
            if fit.regression.gain(fit.raw, share.logit().expand_as(fit.raw)) <= 0:
                return share
            return fit.held_out[:, 1]

        key = "regime", regime, dataset is store.dataset
        return store.once(key, chances, saved=False) if given else share, least

    def _recorded(self, name: str, given: tuple[str, ...]) -> Tensor:
        """The chance that a record has a node's cell: being recorded is one more treatment."""
        store, is_recorded = self.store, self.dataset.showing([], [name])
        options = store.options.updated({"conditioner": "auto"})
        is_hidden = self._is_hidden(name)
        dataset = replace(self.dataset, weight=self.dataset.weight * ~is_hidden) if is_hidden.any() else self.dataset

        def chances() -> Tensor:
            fit = regress_presence(name, is_recorded, given, store.study, dataset, options, store.progress)
            return fit.held_out[:, 1].masked_fill(is_hidden, 1)

        return store.once(("recorded", name, given, self.dataset is store.dataset), chances, saved=False)

    def _is_recorded(self, name: str) -> Tensor:
        """A cell that censoring hides counts as recorded here, since `follow_up` makes up for it."""
        return self.dataset.showing([], [name]) | self._is_hidden(name)

    def _is_hidden(self, name: str) -> Tensor:
        return censored_in(self.dataset.values, hiding(self.store.study.graph, [name]))

    def _follow_up(self, key: FactorKey) -> FollowUp:
        store, dataset, periods = self.store, self.dataset, self.in_periods(key, 0)
        weight = dataset.weight * rows_of(key, store.study, dataset)
        problem = HazardProblem(key, store.study, dataset, weight, store.options, store.progress)
        of_records = "staying", key, dataset is store.dataset
        times = torch.cat([periods.values, periods.ends])
        at_times = store.once(of_records, lambda: problem.chances_of_staying(times), saved=False)
        at_values, staying = at_times.tensor_split([len(periods.values)], 1)
        least = 1e-300 if problem.is_stratified else float(truncation(dataset.count.sum()))
        chances = torch.empty_like(at_values)
        for fold, rows in self.blocks(staying.shape[1]):
            predictors = [self.cells(name, rows)[None, :, None] for name in key.predictors]
            chances[rows] = self.in_periods(key, fold)(predictors, {}, Members()).probs[0, :, 0]
        recorded, is_censored = dataset.values[key.target], censored_in(dataset.values, [key.target])
        past = store.once(
            ("past follow-up", *of_records[1:]), lambda: problem.past_follow_up(periods.values), saved=False
        )
        is_rare = (at_values < RARELY_FOLLOWED) | past
        return FollowUp(recorded, is_censored, periods.ends, periods.values, staying, is_rare, least, chances)

    def _propensity(self, key: FactorKey, stage: Stage) -> Tensor:
        """Stabilised: the chance of the record's own value given its history, over that in all the rows."""
        marginal, cells = self.marginal(key.target, stage), self.dataset.values[key.target]

        def smoothed(unit: Unit, cells: Tensor) -> Tensor:
            assert isinstance(unit, Ordinal)
            return (unit.probs * marginal.moving_kernel(cells[..., None], unit.levels)).sum(-1)

        if marginal.domain.closed:
            propensity = self.loglk(key).exp() * marginal.indicator(cells, cells)
        else:
            propensity = self._held_out(key, self.binned, smoothed)
        rows = marginal.ties(cells) if marginal.domain.levels else marginal.counts.sum()
        return propensity.maximum(truncation(rows))

    def _held_out(
        self, key: FactorKey, factor_of: Callable[[FactorKey, int], Factor], read: Callable[[Unit, Tensor], Tensor]
    ) -> Tensor:
        """[records]: something of each record's unit and its own cell."""
        result = torch.empty_like(self.dataset.weight)
        for fold, rows in self.blocks(64):
            *predictors, cells = (self.cells(name, rows)[None, :, None] for name in (*key.predictors, key.target))
            result[rows] = read(factor_of(key, fold)(predictors, {}, Members()), cells).flatten()
        return result

    def blocks(self, width: int) -> Iterator[tuple[int, Tensor]]:
        """The records of each fold, in chunks whose work fits the cache if each takes `width` numbers."""
        return ((fold, rows[chunk]) for fold, rows in enumerate(self.folds) for chunk in chunks(len(rows), width, 16))

    def cells(self, name: str, rows: Tensor) -> Tensor:
        """A missing cell has no weight, and gets a value that does no harm."""
        column = self.dataset.values[name]
        if not (cells := column.index_select(0, rows)).sum().isnan():
            return cells
        return cells.nan_to_num(self.once(("typical", name), lambda: float(column.nanmedian())))


def truncation(rows: Tensor) -> Tensor:
    """The least that a stabilised propensity is taken to be (Gruber et al. 2022)."""
    rows = rows.clamp(min=8)
    return 5 / (rows.sqrt() * rows.log())
