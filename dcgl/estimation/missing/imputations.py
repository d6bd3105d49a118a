"""The imputations that stand for the records, and the Gibbs sampler that draws their missing cells."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import ImputationModel, LazyRows, Observations, features_of
from dcgl.estimation.missing.distributions import Distribution, Multinomial, categorical_draw
from dcgl.estimation.missing.graph import ImputationGraph
from dcgl.estimation.weighted import group_sums
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.nn.chunks import RowIndex, chunks
from dcgl.nn.encoding import Encoding
from dcgl.nn.seeds import uniform
from dcgl.units.tensors import torch_on

MIN_CHAINS, USUAL_CHAINS, MAX_CHAINS = 2, 4, 10
"""How many Markov chains impute one row."""
CHAINS_IN_ALL = (2000, 16_000)
"""A few rows get more chains, up to the first number in all; many get fewer, down to the second."""
LEAST_ODDS = 1e-12
"""The least odds of an imputation against its row's likeliest. A count of 0 would make variances undefined."""
MAX_SWEEPS = 20
"""The most sweeps of the Gibbs sampler in one burn-in."""
MOST_STAYING = 0.35
"""If no more than this share of the chains stay put when offered fresh draws, no other proposals are needed."""
CHAIN_WIDTH = 32
"""About how many numbers a chain needs at once while it moves."""

Fits = Mapping[str, ImputationModel]


@dataclass(frozen=True)
class ImputationLayout:
    """A record with few ways to be completed has an imputation for each. Any other has independent Markov chains."""

    source: Tensor
    """The record of each imputation. The records that have several come first."""
    turn: Tensor
    """Which of its record's imputations each is."""
    chains: Tensor
    """How many chains each imputation's record has: 0 if it is enumerated."""
    multiple: slice
    """The imputations that are not their record's only one."""
    records: int

    @classmethod
    def of(cls, dataset: Dataset, distributions: Mapping[str, Distribution], sampled: float) -> "ImputationLayout":
        """`distributions` are those of the nodes to fill in. The `dataset` is the share `sampled` of the table."""
        sizes = {
            name: len(distribution.levels) if isinstance(distribution, Multinomial) else torch.inf
            for name, distribution in distributions.items()
        }
        ways = prod(torch.where(dataset.values[name].isnan(), float(size), 1.0) for name, size in sizes.items())
        assert isinstance(ways, Tensor)
        rows = float(dataset.count[ways > 1].sum()) / sampled or 1.0
        per_row = min(MAX_CHAINS, max(CHAINS_IN_ALL[0], min(USUAL_CHAINS * rows, CHAINS_IN_ALL[1])) / rows)
        chains = (per_row * dataset.count).round().clamp(min=MIN_CHAINS)
        enumerated = ways <= chains.clamp(min=USUAL_CHAINS)
        imputations = torch.where(enumerated, ways, chains).long()
        order = (imputations == 1).argsort(stable=True)
        imputations = imputations[order]
        source, ends = order.repeat_interleave(imputations), imputations.cumsum(0)
        turn = torch.arange(len(source), device=dataset.device) - (ends - imputations).repeat_interleave(imputations)
        multiple = slice(0, int(imputations[imputations > 1].sum()))
        return cls(source, turn, (chains * ~enumerated)[source], multiple, len(dataset))

    def totals(self, parts: Tensor) -> Tensor:
        """For each imputation, the sum over all those of its record."""
        return group_sums(parts, self.source, self.records)[self.source]


class Imputations:
    """The imputed rows' values, states and features, and each one's `share` of its record. Moves change them."""

    def __init__(
        self,
        graph: ImputationGraph,
        dataset: Dataset,
        distributions: dict[str, Distribution],
        encodings: dict[str, Encoding],
        rng: torch.Generator,
        sampled: float,
    ) -> None:
        """The chains start at the state 0, until `start` draws them."""
        self.graph, self.distributions, self.encodings, self.rng = graph, distributions, encodings, rng
        self.dataset = dataset
        filled = {name: distributions[name] for name in graph.filled}
        self.layout = layout = ImputationLayout.of(dataset, filled, sampled)
        source = layout.source
        self.weight, self.count = dataset.weight[source], dataset.count[source]
        self.share = 1 / layout.totals(dataset.weight.new_ones(len(source)))
        names = {*encodings, *distributions, *graph.formulas}.union(*map(t.names_in, graph.formulas.values()))
        self.values = {name: dataset.values[name][source] for name in names}
        self.missing = {name: column.isnan() for name, column in self.values.items()}
        was_set = {name: mask[source] for name, mask in dataset.set_in.items()}
        self.informative = {
            name: ~was_set.get(name, self.missing[name].new_zeros(())) & (~self.missing[name] | (name in graph.filled))
            for name in distributions
        }
        """For each node, the mask of imputations in which its conditional holds, and has a value to explain."""
        self.states = {name: distribution.state(self.values[name], rng) for name, distribution in distributions.items()}
        self.features = {name: features_of(encoding, self.values[name]) for name, encoding in encodings.items()}
        self.features |= {f"{name} set": mask.float()[None] for name, mask in was_set.items()}
        self.rows = {name: (self.missing[name] & (layout.chains > 0)).nonzero()[:, 0] for name in graph.filled}
        gaps = torch.stack([self.missing[name] for name in graph.filled]).sum(0)
        self.joint_rows = ((gaps > 1) & (layout.chains > 0)).nonzero()[:, 0]
        """The chains that have several missing cells."""
        turn = layout.turn.clone()
        for name in graph.filled:
            rows = self.missing[name].nonzero()[:, 0]
            if isinstance(distribution := distributions[name], Multinomial):
                self.states[name][rows] = turn[rows] % len(distribution.levels)
                turn[rows] //= len(distribution.levels)
            self._put(name, rows, self.states[name][rows])

    def observations(self, name: str, rows: RowIndex = slice(None)) -> Observations:
        """What the node's imputation model is fitted to, in these imputations."""
        weight = self.weight[rows] * self.share[rows] * self.informative[name][rows]
        return Observations(LazyRows(self.features, rows), self.states[name][rows], weight)

    @property
    def noise(self) -> float:
        """The mean of 1 / chains in the incomplete rows, times their sampling weight. Enumeration has no noise."""
        layout = self.layout
        weight = (self.weight * self.share)[layout.multiple]
        noises = torch.where(layout.chains > 0, self.weight / layout.chains, 0)[layout.multiple]
        return float((weight @ noises / weight.sum()).nan_to_num())

    def as_dataset(self, multipliers: Tensor) -> Dataset:
        """With a record for each imputation, and these bootstrap weights [replicates, imputations]."""
        source, order = self.layout.source.sort(stable=True)
        values = {name: self.values[name][order] for name in (*self.graph.filled, *self.graph.formulas)}
        return self.dataset.copied(source, self.share[order], values, multipliers[:, order])

    def start(self, fits: Fits, chains: Tensor | None = None) -> None:
        """Draws each missing cell, of these chains or of all, given what comes before it."""
        for name, every in self.rows.items():
            rows = every if chains is None else chains[self.missing[name][chains]]
            raw = fits[name].raw(self.observations(name, rows))
            self._put(name, rows, self.distributions[name].sample(raw, self.rng))

    def sweep(self, fits: Fits, burn_in: bool = False) -> None:
        """Moves every chain once in each missing cell, and weighs the enumerated imputations by their likelihood.

        A `burn_in` goes on until the chains have caught up with the fits: until a sweep gains under a standard error.
        """
        layout, multiple = self.layout, self.layout.multiple
        raws = self._raws(fits, multiple)
        logliks = self._logliks(fits, raws) if burn_in else self.weight.new_zeros(())
        for _ in range(MAX_SWEEPS if burn_in else 1):
            if len(self.joint_rows):
                self._move_jointly(self.joint_rows, fits, raws)
            for name, rows in self.rows.items():
                for chunk in chunks(len(rows), CHAIN_WIDTH):
                    self._move(name, rows[chunk], fits, raws)
            before, logliks = logliks, self._logliks(fits, raws)
            gains = (logliks - before) * (self.weight * self.share)[multiple]
            if not gains.sum() > gains.norm():
                break
        source, enumerated = layout.source[multiple], logliks * (layout.chains[multiple] == 0)
        peak = logliks.new_zeros(layout.records).scatter_reduce_(0, source, enumerated, "amax", include_self=False)
        odds = (enumerated - peak[source]).exp().clamp(min=LEAST_ODDS)
        self.share[multiple] = odds / group_sums(odds, source, layout.records)[source]

    def _raws(self, fits: Fits, rows: RowIndex) -> dict[str, Tensor]:
        """Each model's linear predictors in these imputations, as [outputs, rows]."""
        features, weight = LazyRows(self.features, rows), self.weight[rows]
        return {name: fit.raw(Observations(features, self.states[name][rows], weight)) for name, fit in fits.items()}

    def _logliks(self, fits: Fits, raws: dict[str, Tensor]) -> Tensor:
        """The log-likelihood of each imputation that is not its record's only one."""
        rows = self.layout.multiple
        total = self.weight.new_zeros(rows.stop)
        for name, raw in raws.items():
            total += fits[name].distribution.loglk(raw, self.states[name][rows]) * self.informative[name][rows]
        return total

    def _move_jointly(self, rows: Tensor, fits: Fits, raws: dict[str, Tensor]) -> None:
        """A Metropolis-Hastings update that proposes fresh draws of all a chain's cells. It keeps `raws` up to date.

        Near twins that are both missing hold each other in place, so moves of one cell at a time would leave them
        where they started.
        """
        before = {name: self.states[name][rows] for name in self.rows}
        self.start(fits, rows)
        proposed = self._raws(fits, rows)
        # The missing cells' own conditionals cancel against the proposal's.
        gain = self.weight.new_zeros(len(rows))
        for name, fit in fits.items():
            both = torch.stack([proposed[name], raws[name][:, rows]], 1)
            new, old = fit.distribution.loglk(both, self.states[name][rows])
            gain += torch.where(self.informative[name][rows] & ~self.missing[name][rows], new - old, 0)
        accepted = uniform(gain.shape, self.rng, gain).log() < gain
        for name in self.graph.formulas.keys() & self.encodings.keys():
            accepted &= self.values[name][rows].isfinite()
        for name, state in before.items():
            undone = ~accepted & self.missing[name][rows]
            self._put(name, rows[undone], state[undone])
        for name, raw in proposed.items():
            raws[name][:, rows[accepted]] = raw[:, accepted]

    def _move(self, name: str, rows: Tensor, fits: Fits, raws: dict[str, Tensor]) -> None:
        """A multiple-proposal update of one node's cells, given its children. It keeps `raws` up to date."""
        state = self.states[name][rows]
        for proposed, log_weight in fits[name].distribution.proposals(raws[name][:, rows], state, self.rng):
            chosen = self._choose(name, rows, proposed, log_weight, fits, raws)
            # The next proposal is made from this state.
            state.copy_(proposed.gather(0, chosen[None])[0])
            if (chosen == 0).sum() <= MOST_STAYING * len(rows):
                break
        self._put(name, rows, state)

    def _choose(
        self, name: str, rows: Tensor, proposed: Tensor, log_weight: Tensor, fits: Fits, raws: dict[str, Tensor]
    ) -> Tensor:
        """[rows]: which of the states `proposed` [tries, rows] each chain takes, by `log_weight` plus the children's
        log-likelihood. The children's `raws` are updated in place."""
        values = self._with_formulas(name, rows, self.distributions[name].value(proposed))
        tried = LazyRows(self.features, rows)
        for node in values.keys() & self.encodings.keys():
            tried[node] = features_of(self.encodings[node], values[node])
            log_weight = torch.where(values[node].isfinite(), log_weight, -torch.inf)
        moved = []
        for child, fit in fits.items():
            if not (terms := sorted({index for node in values for index in fit.reading.get(node, ())})):
                continue
            raw = list(raws[child].index_select(1, rows))
            for output, part in fit.contribution(tried, terms).items():
                raw[output] = part + (raw[output] - part[0])
                moved.append((raws[child][output], raw[output]))
            loglk = fit.distribution.loglk(raw, self.states[child].index_select(0, rows))
            log_weight = log_weight.addcmul(loglk, self.informative[child].index_select(0, rows))
        chosen = categorical_draw(log_weight, self.rng)
        for stored, by_try in moved:
            stored.index_copy_(0, rows, by_try.gather(0, chosen[None])[0])
        return chosen

    def _with_formulas(self, name: str, rows: Tensor, value: Tensor) -> dict[str, Tensor]:
        """This value of a node in these imputations, and those that its deterministic descendants then have."""
        values = {name: value}
        columns = ChainMap(values, LazyRows(self.values, rows))
        for node in self.graph.filled[name]:
            values[node] = evaluate_on(columns, self.graph.formulas[node], torch_on(value.device))
        return values

    def _put(self, name: str, rows: Tensor, state: Tensor) -> None:
        """Gives the node this state in these imputations, with the values and features that follow from it."""
        self.states[name][rows] = state
        for node, value in self._with_formulas(name, rows, self.distributions[name].value(state)).items():
            self.values[node][rows] = value.nan_to_num(torch.nan, torch.nan, torch.nan)
            if node in self.encodings:
                self.features[node][:, rows] = features_of(self.encodings[node], value)
