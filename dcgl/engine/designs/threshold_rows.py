"""The rows on the two sides of a threshold, with their outcomes and covariates."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dcgl.arrays import Flags, Floats
from dcgl.data.table import commonest
from dcgl.diagnostics import DcglError, error
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.missing.missingness import regress_presence
from dcgl.estimation.store import FactorStore
from dcgl.model import terms as t
from dcgl.model.arithmetic import decode, evaluate_on
from dcgl.model.printer import show, show_level
from dcgl.planner.designs.limits import SIDES, Discontinuity, SideName
from dcgl.stats.bunching import Heaps
from dcgl.stats.local_polynomial import MIN_ROWS, MIN_VALUES, Side

# These are judgements.
MAX_LEVELS = 20
"""Of a covariate whose values are names, how many of the commonest get a column."""
MIN_CHANCE = 0.05
"""The chance of being recorded is taken to be no less, so that no row stands for more than 20."""


@dataclass(frozen=True)
class ThresholdRows:
    """The rows around one threshold. Arrays are over all the records as they were read, with no cell imputed."""

    at: Discontinuity
    store: FactorStore

    @property
    def dataset(self) -> Dataset:
        return self.store.raw_dataset

    @property
    def tolerance(self) -> float:
        """A score within this of the threshold is at it, but for rounding error."""
        return 1e-12 * max(1, abs(self.at.cutoff))

    @cached_property
    def upstream(self) -> set[str]:
        """The nodes that the outcomes read, and their ancestors."""
        return self.store.study.graph.ancestors(name for term in self.at.outcomes for name in t.names_in(term))

    @cached_property
    def outcomes(self) -> Floats:
        """[records, outcomes]"""
        return np.column_stack([evaluate_on(self._values, term) for term in self.at.outcomes])

    @cached_property
    def sides(self) -> dict[SideName, Side]:
        """The subgroup's records in which no experiment has set anything upstream. The rules say which side the
        threshold itself is on, and each side ends where another rule changes."""
        at, dataset = self.at, self.dataset
        offset = self._values[at.score] - at.cutoff
        is_member = self._holds(at.given) & ~np.isnan(offset)
        for name in (self.upstream | {at.score}) & dataset.set_in.keys():
            is_member &= ~dataset.set_in[name].cpu().numpy()
        is_near = abs(offset) <= self.tolerance
        weight, count = dataset.weight.cpu().numpy(), dataset.count.cpu().numpy()
        sides = {}
        for name, events, distance in zip(SIDES, (at.above, at.below), (offset, -offset), strict=True):
            holds = self._holds(events)
            end = distance[is_member & ~holds & ~is_near & (distance > 0)].min(initial=np.inf)
            records = np.flatnonzero(is_member & holds & (is_near | (distance > 0)) & (distance < end) & (weight > 0))
            records = records[distance[records].argsort()]
            cluster = None if dataset.cluster is None else dataset.cluster.cpu().numpy()[records]
            arrays = abs(distance[records]), weight[records], count[records], cluster, self.outcomes[records]
            sides[name] = Side(records, *arrays)
        return sides

    def with_outcomes(self) -> dict[SideName, Side]:
        """The sides' records that have the score and all their outcomes, weighted by the inverse chance of that."""
        read = [self._values[name] for term in self.at.outcomes for name in t.names_in(term)]
        is_recorded = np.asarray(~np.isnan(read).any(0))
        sides = {name: side.where(is_recorded[side.records]) for name, side in self.sides.items()}
        for term, *columns in zip(self.at.outcomes, *(side.columns.T for side in sides.values()), strict=True):
            if not all(np.isfinite(column).all() for column in columns):
                hint = "look for a division by zero, or the log of a value not above 0"
                raise error("not-finite", term.span, f"{show(term)} is not a finite number in every row", hint)
        has_score = ~np.isnan(self._values[self.at.score])
        chance = self._chance(has_score, np.ones_like(has_score)) * self._chance(is_recorded, has_score)
        return {name: replace(side, weight=side.weight / chance[side.records]) for name, side in sides.items()}

    def features(self, names: Collection[str], filled: bool = True) -> dict[str, Floats]:
        """A column for each number, and one for each common level of a name. Where a cell is missing, a `filled` column
        has its mean, and one more column says so."""
        study = self.store.study
        features: dict[str, Floats] = {}
        for name in study.graph.ordered(self._values.keys() & names):
            values, is_missing = self._values[name], np.isnan(self._values[name])
            if is_missing.all():
                continue
            columns = {name: values}
            if study.domains[name].nominal:
                levels = commonest(values[~is_missing])
                common = levels[: MAX_LEVELS if len(levels) > 2 else 1]
                labels = (f"{name} = {show_level(level)}" for level in decode(common, study.domains[name].date))
                columns = {label: values == level for label, level in zip(labels, common, strict=True)}
            if is_missing.any():
                for label, column in columns.items():
                    columns[label] = np.where(is_missing, column[~is_missing].mean() if filled else np.nan, column)
                columns[f"whether {name} is missing"] = is_missing
            features |= columns
        return features

    @cached_property
    def heaps(self) -> Heaps:
        """The rows of a cluster that share a score count once."""
        score, dataset = self._values[self.at.score], self.dataset
        if dataset.cluster is None:
            return Heaps.of(score, dataset.count.cpu().numpy())
        pairs = np.unique(score + 1j * dataset.cluster.cpu().numpy(), return_inverse=True)[1]
        return Heaps.of(score, 1 / np.bincount(pairs)[pairs])

    def too_few(self, name: SideName) -> DcglError:
        side = self.with_outcomes()[name]
        rows, values = round(side.count.sum()), len(side.values)
        has = f"only {values} value{'s' * (values > 1)} of {self.at.score}" if rows >= MIN_ROWS else f"only {rows}"
        message = f"too few rows with the outcome lie {name} {self.at.place}: {has if rows else 'none'}"
        hint = (
            f"each side needs {MIN_ROWS} rows that have the outcome, at {MIN_VALUES} values of {self.at.score} or more"
        )
        return error("too-few-rows", self.at.span, message, hint)

    @cached_property
    def _values(self) -> dict[str, Floats]:
        return {name: column.cpu().numpy() for name, column in self.dataset.values.items()}

    def _holds(self, events: Iterable[t.Term]) -> Flags:
        everywhere = np.ones(len(self.dataset), dtype=bool)
        return np.all([everywhere, *(everywhere & (evaluate_on(self._values, event) == 1) for event in events)], axis=0)

    def _chance(self, is_recorded: Flags, among: Flags) -> Floats:
        """The cross-fitted chance of being recorded, given the nodes upstream that all the records `among` have. It is
        1 if those only tell the score, which the local fit allows for already."""
        store, graph = self.store, self.store.study.graph
        if is_recorded[among].all():
            return np.ones(len(among))
        names = self._values.keys() & (self.upstream | {self.at.score})
        given = graph.ordered(name for name in names if not np.isnan(self._values[name][among]).any())
        if graph.sources(given) <= graph.sources([self.at.score]):
            return np.ones(len(among))
        present = torch.as_tensor(is_recorded, device=store.device)
        options = store.options.updated({"conditioner": "splines"})
        fit = regress_presence(self.at.place, present, given, store.study, self.dataset, options, store.progress)
        return fit.held_out[:, 1].clamp(min=MIN_CHANCE).cpu().numpy()
