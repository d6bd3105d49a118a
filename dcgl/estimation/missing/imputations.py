"""The imputations that stand for the records, and the Gibbs sampler that draws their missing cells."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod

import torch
from torch import Tensor

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.conditional import ImputationModel, Observations
from dcgl.estimation.missing.distributions import Distribution, Multinomial, categorical_draw
from dcgl.estimation.missing.graph import ImputationGraph
from dcgl.estimation.weighted import group_sums
from dcgl.model import terms as t
from dcgl.model.arithmetic import evaluate_on
from dcgl.nn.encoding import Encoding
from dcgl.units.tensors import torch_on

CHAINS = (2, 4, 10)
"""The least, the usual and the greatest number of chains for a row."""
CHAINS_IN_ALL = (2000, 40_000)
"""A few rows get more chains, up to the first number in all; many get fewer, down to the second."""
LEAST_ODDS = 1e-12
"""The least odds of an imputation against its row's likeliest. A count of 0 would make variances undefined."""
MAX_SWEEPS = 20
"""The most sweeps of the Gibbs sampler in one burn-in."""


@dataclass(frozen=True)
class ImputationLayout:
    """A record with few ways to be completed has an imputation for each. Any other has independent Markov chains."""

    source: Tensor
    """The record of each imputation."""
    turn: Tensor
    """Which of its record's imputations each is."""
    chains: Tensor
    """How many chains each imputation's record has: 0 if it is enumerated."""

    @classmethod
    def of(cls, dataset: Dataset, distributions: Mapping[str, Distribution]) -> "ImputationLayout":
        """`distributions` are those of the nodes to fill in."""
        sizes = {
            name: len(distribution.levels) if isinstance(distribution, Multinomial) else torch.inf
            for name, distribution in distributions.items()
        }
        ways = prod(torch.where(dataset.values[name].isnan(), float(size), 1.0) for name, size in sizes.items())
        assert isinstance(ways, Tensor)
        rows, (least, usual, most) = float(dataset.count[ways > 1].sum()) or 1.0, CHAINS
        per_row = min(most, max(CHAINS_IN_ALL[0], min(usual * rows, CHAINS_IN_ALL[1])) / rows)
        chains = (per_row * dataset.count).round().clamp(min=least)
        enumerated = ways <= chains.clamp(min=usual)
        imputations = torch.where(enumerated, ways, chains).long()
        source = torch.arange(len(dataset), device=dataset.device).repeat_interleave(imputations)
        turn = torch.arange(len(source), device=dataset.device) - (imputations.cumsum(0) - imputations)[source]
        return cls(source, turn, (chains * ~enumerated)[source])

    @cached_property
    def multiple(self) -> Tensor:
        """The imputations that are not their record's only one."""
        return (self.source.bincount() > 1)[self.source].nonzero()[:, 0]

    @cached_property
    def single(self) -> Tensor:
        """The imputations that are their record's only one."""
        return (self.source.bincount() == 1)[self.source].nonzero()[:, 0]

    @property
    def records(self) -> int:
        return int(self.source[-1]) + 1

    def totals(self, parts: Tensor) -> Tensor:
        """For each record, the sum over its imputations."""
        return group_sums(parts, self.source, self.records)


class Imputations:
    """The imputed rows' values, states and features, and each one's `share` of its record. Moves change them."""

    def __init__(
        self,
        graph: ImputationGraph,
        dataset: Dataset,
        distributions: dict[str, Distribution],
        encodings: dict[str, Encoding],
        rng: torch.Generator,
    ) -> None:
        """The chains start at the state 0, until `start` draws them."""
        self.graph, self.distributions, self.encodings, self.rng = graph, distributions, encodings, rng
        self.layout = layout = ImputationLayout.of(dataset, {name: distributions[name] for name in graph.filled})
        source = layout.source
        self.weight = dataset.weight[source]
        self.share = 1 / layout.totals(dataset.weight.new_ones(len(source)))[source]
        names = {
            *encodings,
            *distributions,
            *graph.formulas,
            *(name for formula in graph.formulas.values() for name in t.names_in(formula)),
        }
        self.values = {name: dataset.values[name][source] for name in names}
        self.missing = {name: column.isnan() for name, column in self.values.items()}
        was_set = {name: mask[source] for name, mask in dataset.set_in.items()}
        self.informative = {
            name: ~was_set.get(name, self.missing[name].new_zeros(())) & (~self.missing[name] | (name in graph.filled))
            for name in distributions
        }
        """For each node, the mask of imputations in which its conditional holds, and has a value to explain."""
        self.states = {name: distribution.state(self.values[name], rng) for name, distribution in distributions.items()}
        self.features = {name: encoding(self.values[name]).nan_to_num() for name, encoding in encodings.items()}
        self.features |= {f"{name} set": mask.double()[:, None] for name, mask in was_set.items()}
        self.rows = {name: (self.missing[name] & (layout.chains > 0)).nonzero()[:, 0] for name in graph.filled}
        turn = layout.turn.clone()
        for name in graph.filled:
            rows = self.missing[name].nonzero()[:, 0]
            if isinstance(distribution := distributions[name], Multinomial):
                self.states[name][rows] = turn[rows] % len(distribution.levels)
                turn[rows] //= len(distribution.levels)
            self._put(name, rows, self.states[name][rows])

    def observations(self, name: str, rows: Tensor | slice = slice(None)) -> Observations:
        """What the node's imputation model is fitted to, in these imputations."""
        features = _Rows(self.features, rows)
        return Observations(
            features, self.states[name][rows], (self.weight * self.share * self.informative[name])[rows]
        )

    def start(self, fits: Mapping[str, ImputationModel]) -> None:
        """Draws each missing cell given what comes before it."""
        for name, rows in self.rows.items():
            self._put(
                name, rows, self.distributions[name].sample(fits[name].raw(self.observations(name, rows)), self.rng)
            )

    def burn_in(self, fits: Mapping[str, ImputationModel]) -> None:
        """Sweeps until the chains have caught up with these fits, and so their likelihood has stopped rising."""
        loglik = self.sweep(fits)
        for _ in range(MAX_SWEEPS if self.layout.chains.any() else 0):
            before, loglik = loglik, self.sweep(fits)
            if loglik <= before:
                break

    def sweep(self, fits: Mapping[str, ImputationModel]) -> float:
        """Moves every chain once in each missing cell, and weighs the other imputations. Returns the log-likelihood."""
        raws, layout = {name: fit.raw(self.observations(name)) for name, fit in fits.items()}, self.layout
        for name, rows in self.rows.items():
            if len(rows):
                self._move(name, rows, fits, raws)
        logs = (
            fit.distribution.loglk(raws[name], self.states[name]) * self.informative[name] for name, fit in fits.items()
        )
        total = torch.stack([*logs]).sum(0)
        enumerated = total * (layout.chains == 0)
        peak = layout.totals(enumerated).scatter_reduce_(0, layout.source, enumerated, "amax", include_self=False)
        odds = (enumerated - peak[layout.source]).exp().clamp(min=LEAST_ODDS)
        self.share = odds / layout.totals(odds)[layout.source]
        return float((self.weight * self.share) @ total)

    def _move(self, name: str, rows: Tensor, fits: Mapping[str, ImputationModel], raws: dict[str, Tensor]) -> None:
        """A multiple-proposal update of one node's cells, given its children. It keeps `raws` up to date."""
        distribution, changing = fits[name].distribution, (name, *self.graph.filled[name])
        here = _Rows(self.features, rows[:, None])
        touched = {
            child: indices
            for child, fit in fits.items()
            if (indices := sorted({index for node in changing for index in fit.reading.get(node, ())}))
        }
        rests = {
            child: raws[child][rows, None] - fits[child].contribution(here, terms) for child, terms in touched.items()
        }
        state, line = self.states[name][rows], torch.arange(len(rows), device=rows.device)
        for proposed, log_weight in distribution.proposals(raws[name][rows], state, self.rng):
            values = self._with_formulas(name, rows[:, None], distribution.value(proposed))
            tried = ChainMap(
                {node: self.encodings[node](values[node]) for node in values if node in self.encodings}, here
            )
            moved = {child: rests[child] + fits[child].contribution(tried, terms) for child, terms in touched.items()}
            for child, raw in moved.items():
                loglk = fits[child].distribution.loglk(raw, self.states[child][rows, None])
                log_weight = log_weight + torch.where(self.informative[child][rows, None], loglk, 0)
            for node in values.keys() & self.encodings.keys():
                log_weight = torch.where(values[node].isfinite(), log_weight, -torch.inf)
            chosen = categorical_draw(log_weight, self.rng)
            # The next proposal is made from this state.
            state.copy_(proposed[line, chosen])
        for child, raw in moved.items():
            raws[child][rows] = raw[line, chosen].nan_to_num(0, 0, 0)
        self._put(name, rows, state)

    def _with_formulas(self, name: str, rows: Tensor, value: Tensor) -> dict[str, Tensor]:
        """This value of a node in these imputations, and those that its deterministic descendants then have."""
        values = {name: value}
        columns = ChainMap(values, _Rows(self.values, rows))
        for node in self.graph.filled[name]:
            values[node] = evaluate_on(columns, self.graph.formulas[node], torch_on(value.device))
        return values

    def _put(self, name: str, rows: Tensor, state: Tensor) -> None:
        self.states[name][rows] = state
        for node, value in self._with_formulas(name, rows, self.distributions[name].value(state)).items():
            self.values[node][rows] = value.nan_to_num(torch.nan, torch.nan, torch.nan)
            if node in self.encodings:
                self.features[node][rows] = self.encodings[node](value).nan_to_num(0, 0, 0)


class _Rows(dict[str, Tensor]):
    """Some rows of each column, taken when it is first read."""

    def __init__(self, columns: Mapping[str, Tensor], rows: Tensor | slice) -> None:
        self.columns, self.rows = columns, rows

    def __missing__(self, name: str) -> Tensor:
        return self.setdefault(name, self.columns[name][self.rows])
