"""The table as tensors, with its cross-validation folds (`dataset_of`) and bootstrap weights (`Dataset.multipliers`).

Rows are sorted and merged first, so nothing that follows depends on their order, or on whether equal rows were written
out or counted. A *record* stands for the equal rows of one fold.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats, Indices
from dcgl.data.roles import is_series, time_nodes
from dcgl.data.series import input_loadings
from dcgl.data.table import Table, columns_of, ranks
from dcgl.estimation.weighted import group_sums
from dcgl.model.domains import Domain
from dcgl.model.graph import Graph
from dcgl.nn.chunks import RowIndex
from dcgl.nn.encoding import Encoding
from dcgl.nn.members import Members
from dcgl.nn.seeds import generator, normal, permutation

MAX_REPLICATES = 1000
MIN_REPLICATES = 40
LONG = 2**15
"""With more rows than this, the fits that leave out different folds hardly differ."""
MIN_SERIAL = 10
"""So many consecutive whole numbers, one to a cluster, are taken for labels. A heuristic: fewer may well be doses."""
_REPLICATE_CELLS = 2**22
"""The memory budget for replicates times records."""
_ALL = slice(None)


@dataclass(frozen=True, eq=False)
class Dataset:
    """What every fit reads. Its tensors are [records] unless stated, and all on one device."""

    values: dict[str, Tensor]
    """A column for each node. NaN is a missing cell."""
    count: Tensor
    """How many rows each record stands for."""
    weight: Tensor
    """The count times the sampling weight, scaled so that a row weighs 1 on average."""
    fold: Tensor
    cluster: Tensor | None
    """Numbered from 0."""
    members: Members
    seed: int
    distinct_of_record: Tensor
    """Which distinct row each record is."""
    distinct_of_row: Tensor
    """[table rows]: which distinct row each row of the table is."""
    set_in: dict[str, Tensor] = field(default_factory=dict)
    """For each node that experiments set, the records in which they do."""
    imputed: dict[str, Tensor] = field(default_factory=dict)
    """For each node whose missing cells are imputed, the records in which they are. Their counts are fractions."""
    imputed_multipliers: Tensor | None = None
    """Takes the place of `multipliers` in a dataset that was `copied` from another."""
    weighted: tuple[str, ...] = ()
    """The nodes for which the records that have them are weighted to stand for the others, which are left out."""
    unconverged: frozenset[str] = frozenset()
    """The nodes whose imputations come from models that EM has not settled, or that lack fit."""
    cluster_nodes: frozenset[str] = frozenset()
    """The parents that label the clusters. If there are any, the folds cut across the clusters."""
    loadings: Tensor | None = None
    """[records, directions]: in a series, how the bootstrap weights follow the drift of the inputs."""

    def __len__(self) -> int:
        return len(self.count)

    @property
    def device(self) -> torch.device:
        return self.count.device

    @cached_property
    def units(self) -> int:
        """How many independent observations there are: clusters, or else rows."""
        return int(self.count.sum().round() if self.cluster is None else self.cluster.max() + 1)

    @cached_property
    def fold_records(self) -> list[Tensor]:
        """The indices of each fold's records."""
        return [(self.fold == fold).nonzero()[:, 0] for fold in range(self.members.folds)]

    @cached_property
    def multipliers(self) -> Tensor:
        """[replicates, records], float32: the weights of the Bayesian bootstrap (Rubin 1981), less 1.

        Each row, or each cluster, gets an Exponential(1) weight. All fits share these, so their errors go together.
        """
        if self.imputed_multipliers is not None:
            return self.imputed_multipliers
        multipliers = self.independent_multipliers
        multipliers = multipliers if self.cluster is None else multipliers[:, self.cluster]
        if self.loadings is None:
            return multipliers
        drift = normal((len(multipliers), self.loadings.shape[1]), generator(self.seed, "drift"), self.loadings)
        return multipliers + (drift @ self.loadings.T).float()

    @cached_property
    def independent_multipliers(self) -> Tensor:
        """The bootstrap weights less 1, as [replicates, clusters], or [replicates, records] if there are none."""
        rng = np.random.default_rng([self.seed, 1])
        counts = self.count.cpu().numpy() if self.cluster is None else np.ones(self.units)
        draws = rng.standard_exponential((self.members.replicates, len(counts)), np.float32)
        if len(merged := np.flatnonzero(counts != 1)):
            for replicate in draws:
                replicate[merged] = rng.standard_gamma(counts[merged]) / counts[merged]
        return torch.as_tensor(np.subtract(draws, 1, out=draws), device=self.device)

    def encoding(self, name: str, domain: Domain) -> Encoding:
        """A node's columns as a predictor, scaled on all the records. Every fit that reads the node shares them."""
        if name not in self._encodings:
            self._encodings[name] = Encoding.of(domain, self.values[name], self.weight, ranked=True)
        return self._encodings[name]

    @cached_property
    def _encodings(self) -> dict[str, Encoding]:
        return {}

    @cached_property
    def _incomplete(self) -> set[str]:
        """The nodes with a missing cell."""
        return {name for name, column in self.values.items() if column.sum().isnan()}

    @cached_property
    def _shuffled(self) -> Tensor:
        return permutation(len(self), generator(self.seed, "sample"), self.device)

    def sample(self, among: Tensor, size: int) -> Tensor:
        """The indices of `size` of the records in the mask `among`, or of all if there are fewer, in random order."""
        chosen = self._shuffled[:0]
        for chunk in self._shuffled.split(4 * size):
            chosen = torch.cat([chosen, chunk.masked_select(among.gather(0, chunk))])
            if len(chosen) >= size:
                break
        return chosen[:size]

    def distinct_in(self, names: Iterable[str], among: Tensor) -> tuple[Tensor, Tensor]:
        """`distinct_rows` of these nodes in the mask `among`: a record of each kind, and each one's kind."""
        records = among.nonzero()[:, 0]
        indices = distinct_rows(self.values[name].index_select(0, records).cpu().numpy() for name in names)
        first, kind = (torch.as_tensor(part, device=self.device) for part in indices)
        return records[first], kind

    def subset(self, records: Tensor, multipliers: Tensor) -> "Dataset":
        """A dataset of these records, each with its whole weight. `multipliers` is [replicates, len(records)]."""
        return self.copied(records, self.count.new_ones(()), {}, multipliers)

    def copied(self, source: Tensor, share: Tensor, filled: dict[str, Tensor], multipliers: Tensor) -> "Dataset":
        """A dataset of the records `source`, each with a `share` of its weight and the same fold and cluster.

        `filled` has the columns that are imputed, and `multipliers` is [replicates, len(source)].
        """
        return replace(
            self,
            values={name: column[source] for name, column in self.values.items()} | filled,
            count=self.count[source] * share,
            weight=self.weight[source] * share,
            fold=self.fold[source],
            cluster=None if self.cluster is None else self.cluster[source],
            distinct_of_record=self.distinct_of_record[source],
            set_in={name: was_set[source] for name, was_set in self.set_in.items()},
            imputed={name: self.values[name][source].isnan() for name in filled},
            imputed_multipliers=multipliers,
            loadings=None,
        )

    def showing(self, natural: Iterable[str], present: Iterable[str] = (), held: Iterable[str] = ()) -> Tensor:
        """The mask of records where `natural` and `present` nodes have values, and experiments set no `natural` node
        and every `held` one."""
        rows = torch.ones_like(self.count, dtype=torch.bool)
        natural = set(natural)
        for name in natural.union(present) & self._incomplete:
            rows &= ~self.values[name].isnan()
        for name in natural.intersection(self.set_in):
            rows &= ~self.set_in[name]
        for name in held:
            rows &= self.set_in[name]
        return rows

    def measured(self, names: Iterable[str], held: Iterable[str] = ()) -> Tensor:
        """The mask of records where these nodes are neither missing nor imputed, and experiments set those `held`."""
        names = list(names)
        rows = self.showing([], names, held)
        for name in self.imputed.keys() & names:
            rows &= ~self.imputed[name]
        return rows

    def reweighed(self, weight: Tensor, members: Members) -> Iterator[Tensor]:
        """`weight` under each member, in chunks of [members, records]: as it is for the folds, then bootstrapped."""
        yield weight.expand(members.folds, -1)
        if members.rounds:
            for chunk in self.multipliers[: members.replicates].split(max(1, _REPLICATE_CELLS // len(self))):
                yield chunk.to(weight.dtype, copy=True).add_(1).clamp_(min=1e-12).mul_(weight)

    def totals(self, group: Tensor, members: Members, rows: Tensor | None = None) -> Tensor:
        """[members, groups]: the weight in each group of records. Only those in the mask `rows` count."""
        size = int(group.max()) + 1
        chunks = self.reweighed(self.weight if rows is None else self.weight * rows, members)
        return torch.cat([group_sums(weights, group, size, dim=1) for weights in chunks])

    def of_rows(self, rows: Tensor, members: Members) -> Tensor:
        """[members, rows]: the bootstrap weights of these rows of the table."""
        distinct, which = self.distinct_of_row[rows].unique(return_inverse=True)
        records = torch.isin(self.distinct_of_record, distinct).nonzero()[:, 0]
        multipliers = self.multipliers[: members.replicates, records]
        subset = self.subset(records, multipliers)
        totals = subset.totals(torch.searchsorted(distinct, subset.distinct_of_record), members)
        return (totals / totals[0])[:, which]

    def training(self, weight: Tensor) -> Tensor:
        """[folds, records]: the weights for cross-fitting, which are 0 in each member's own fold."""
        return weight * (self.fold != torch.arange(self.members.folds, device=self.device)[:, None])

    def held_out(self, per_fold: Tensor) -> Tensor:
        """From [folds, records, ...], each record's entry from the member that did not train on it."""
        return per_fold[self.fold, torch.arange(len(self), device=self.device)]

    def z_statistic(self, difference: Tensor, weight: Tensor, rows: RowIndex = _ALL) -> float:
        """The z statistic of the weighted mean of a difference, which like `weight` is given for the records `rows`."""
        difference = torch.where(weight > 0, difference, 0).nan_to_num(nan=-1e6, neginf=-1e6, posinf=1e6)
        parts = weight * difference
        return float(parts.sum() / (self.covariance(parts[:, None], weight, rows).sqrt() + 1e-9))

    def covariance(self, parts: Tensor, weight: Tensor, rows: RowIndex = _ALL) -> Tensor:
        """The cluster-robust covariance of the column totals of `parts` [rows, columns], which is already weighted."""
        centred = parts - weight[:, None] * (parts.sum(0) / weight.sum())
        if self.imputed_multipliers is not None:
            # The imputations of a row go together, and all rows share in the error of the imputation model.
            moves = (self.imputed_multipliers[:, rows] @ centred.float()).double()
            return moves.T @ moves / len(moves)
        if self.cluster is None:
            return centred.T @ (centred / self.count[rows, None])
        totals = group_sums(centred, self.cluster[rows], self.units)
        return totals.T @ totals


def dataset_of(
    table: Table, folds: int, seed: int, device: torch.device | str = "cpu", graph: Graph | None = None
) -> Dataset:
    """Merges equal rows and deals them into folds at random.

    Whole clusters stay together, unless a parent in `graph` labels them: its effects could not be learned otherwise.
    """
    rng = np.random.default_rng([seed, 0])
    clusters = [] if table.clusters is None else [table.clusters]
    experiments = [table.set_in[name].astype(np.float64) for name in sorted(table.set_in)]
    columns = [table.values[name] for name in sorted(table.values)]
    first, distinct_of_row = distinct_rows([*columns, table.survey, *clusters, *experiments])
    totals = np.bincount(distinct_of_row, table.counts).astype(np.int64)

    cluster = ranks(clusters[0])[first] if clusters else None
    cluster_nodes = _cluster_nodes(table, graph)
    together = None if cluster_nodes else cluster
    turns = rng.permutation(len(first)) if together is None else rng.permutation(together.max() + 1)[together]
    distinct, fold, count = np.arange(len(first)), turns % folds, totals.astype(np.float64)
    if together is None and (totals > 1).any():
        dealt = np.zeros((len(first), folds), dtype=np.int64)
        dealt[distinct, fold] = totals
        dealt[totals > 1] = rng.multinomial(totals[totals > 1], np.full(folds, 1 / folds))
        distinct, fold = dealt.nonzero()
        count = dealt[distinct, fold].astype(np.float64)

    rows = first[distinct]
    weight = count * table.survey[rows]
    replicates = np.clip(_REPLICATE_CELLS // len(rows), MIN_REPLICATES, MAX_REPLICATES)
    tensor = partial(torch.as_tensor, device=device)
    loadings = tensor(input_loadings(table, graph)[rows]) if clusters and graph and is_series(graph) else None
    return Dataset(
        {name: tensor(values.take(rows)) for name, values in table.values.items()},
        tensor(count),
        tensor(weight * (count.sum() / weight.sum())),
        tensor(fold),
        None if cluster is None else tensor(cluster[distinct]),
        Members(folds, -(-int(replicates) // folds)),
        seed,
        tensor(distinct),
        tensor(distinct_of_row),
        {name: tensor(was_set[rows]) for name, was_set in table.set_in.items()},
        cluster_nodes=cluster_nodes,
        loadings=loadings,
    )


def distinct_rows(columns: Iterable[Floats]) -> tuple[Indices, Indices]:
    """The index of one row of each kind, in sorted order, and the kind of each row. Missing cells are alike."""
    columns = iter(columns)
    order = np.arange(len(leading := next(columns)))
    starts = order == 0
    for column in chain([leading], columns):
        # Only the rows that are still tied are sorted further.
        if not (tied := ~(starts & np.roll(starts, -1))).any():
            break
        rows = order[tied]
        key = np.nan_to_num(column[rows], nan=np.inf, posinf=np.inf, neginf=-np.inf)
        rising = np.argsort(key)  # It need not be stable, which would take five times as long.
        if column is not leading:
            rising = rising[np.argsort(starts.cumsum()[tied][rising] * len(rows) + np.arange(len(rows)))]
        order[tied], key = rows[rising], key[rising]
        starts[tied] |= np.r_[True, key[1:] != key[:-1]]
    kind = np.empty(len(order), dtype=np.intp)
    kind[order] = starts.cumsum() - 1
    return np.minimum.reduceat(order, np.flatnonzero(starts)), kind


def _cluster_nodes(table: Table, graph: Graph | None) -> frozenset[str]:
    """The parents that are one-to-one with the clusters and are labels: names, the `cluster` column's whole numbers,
    or serial numbers. Any other number that is constant within clusters is a covariate or a treatment."""
    clusters = table.clusters
    if clusters is None:
        return frozenset()
    if graph and is_series(graph):
        # A block is no unit. But a period that has an effect of its own cannot be held out whole.
        assert table.periods is not None
        periods = len(np.unique(table.periods))
        clocks = (name for name in time_nodes(graph) if graph.children[name] and name in table.values)
        repeats = table.size >= 2 * periods
        return frozenset(name for name in clocks if repeats and len(np.unique(table.values[name])) == periods)
    count = len(np.unique(clusters))

    def labels_clusters(name: str) -> bool:
        values = table.values[name]
        if not len(np.unique(values)) == count == len(distinct_rows([values, clusters])[0]):
            return False
        if table.domains[name].nominal:
            return True
        if not (graph and graph.data and graph.data.cluster and (values == values.round()).all()):
            return False
        is_serial = count >= MIN_SERIAL and np.ptp(values) == count - 1
        return bool(is_serial) or columns_of(graph.nodes[name]) == (graph.data.cluster.name,)

    return frozenset(name for name in table.values if (not graph or graph.children.get(name)) and labels_clusters(name))
