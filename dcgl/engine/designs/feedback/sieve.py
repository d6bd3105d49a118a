"""The directions in which a mechanism is corrected: functions of its parents, times functions of its value."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dcgl.data.roles import panel_nodes
from dcgl.engine.designs.feedback.components import Components
from dcgl.engine.designs.feedback.dynamics import FittedMechanism
from dcgl.engine.designs.feedback.parent_basis import BasisColumn, ParentBasis
from dcgl.estimation.weighted import group_sums, quantiles
from dcgl.families import FINITE_FAMILIES
from dcgl.model.options import Options
from dcgl.nn.seeds import generator
from dcgl.units import Unit

# These sizes and priors are local heuristics, set by judgement and checked by benchmarks/feedback.py.
MAX_FEATURES, MAX_SCORES = 192, 768
ROWS_PER_FEATURE, MIN_FEATURES = 8, 16
"""Beyond the main effects, there is a feature for so many rows, or for so many events of a node that has levels. But
there are always a few: over many periods, what each mechanism of one period cannot show adds up."""
MAIN_SCALE = 2.0
"""The prior standard deviation of a tilt along a main effect, in log odds or in standard deviations of the node."""
SCALES = tuple(0.005 * 2 ** (step / 2) for step in range(17))
"""The grid of prior standard deviations for a tilt along any other kind of feature, up to about 1."""
TAIL = 0.001
"""The share of the rows at each end of a number that is too small to show how a mechanism behaves there."""


@dataclass(frozen=True)
class Sieve:
    """A mechanism's scores, and what the rows say of them.

    A score is one of the `Components` of the value, times one of the first so many features of the parents. A level's
    indicator and a number's residual have all the features, its spread the main effects, and its shape the constant.
    What the model fixes is not corrected: a linear conditioner has only main effects, and a declared family no shape.
    """

    mechanism: FittedMechanism
    options: Options
    components: Components

    @cached_property
    def features(self) -> ParentBasis:
        graph, domains, names = self.mechanism.study.graph, self.mechanism.study.domains, self._names
        parents = self.mechanism.node.parents
        columns = [
            BasisColumn.of(self.mechanism.cells(name), domains[name].nominal, name == graph.time_node, name in parents)
            for name in names
        ]
        cells = self.mechanism.cells(self.mechanism.key.target)
        counts = self.mechanism.dataset.count[self.mechanism.rows]
        rows, levels = counts.sum(), self.components.levels
        if levels is not None:
            rows -= cells.unique(return_inverse=True)[1].bincount(counts).max()  # The commonest level is no event.
        components = 1 if levels is None else max(1, len(levels) - 1)
        affordable = min(MAX_FEATURES, max(MIN_FEATURES, int(rows) // ROWS_PER_FEATURE)) // components
        size = 0 if self.options.is_linear else affordable
        time = names.index(graph.time_node) if graph.time_node in names else None
        return ParentBasis.of(columns, time, size, cells.device)

    @cached_property
    def widths(self) -> list[int]:
        """For each component, with how many features it makes a score."""
        node, features, levels = self.mechanism.node, self.features, self.components.levels
        if levels is not None:
            return [min(len(features), MAX_SCORES // len(levels))] * (len(levels) - 1)
        has_mean = "mean" in self.mechanism.fit.whole.predictors
        spread = 0 if "scale" in node.written else 1 if self.options.is_linear else features.main
        shape = int(node.family in (None, *FINITE_FAMILIES, "Flow", "Empirical", "Mixture"))
        return [len(features) * has_mean, spread, shape, shape, shape]

    @cached_property
    def precision(self) -> Tensor:
        """[scores]: the prior precision of the tilt along each, by empirical Bayes.

        Each kind of feature has its own. It is large where the mechanism is close to its main effects, so that curves
        and products which the rows do not show add little variance.
        """
        kinds = torch.cat([self.features.kinds[:width] for width in [0, *self.widths]])
        precision = torch.where(kinds == 0, 1e-6, SCALES[len(SCALES) // 2] ** -2).double()
        for kind in kinds[kinds > 0].unique():
            precision[kinds == kind] = 1 / _prior_variance(
                self.information, self._score_at_zero, precision, kinds == kind
            )
        return torch.where(kinds == 0, MAIN_SCALE**-2, precision)

    @cached_property
    def information(self) -> Tensor:
        """[scores, scores]: the covariance of the scores under the fit, summed over the rows."""
        total = self.mechanism.dataset.weight.new_zeros(sum(self.widths), sum(self.widths))
        for chunk in self.components.held_out if self.widths else ():
            features, covariance = self._features_in(chunk.places), chunk.weight * chunk.covariance
            blocks = [
                [(features[:first] * covariance[i, j]) @ features[:second].T for j, second in enumerate(self.widths)]
                for i, first in enumerate(self.widths)
            ]
            total += torch.cat([torch.cat(row, 1) for row in blocks])
        return (total + total.T) / 2

    def gradient(
        self, unit: Unit, values: Tensor, predictors: dict[str, Tensor], kept: Tensor, influence: Tensor
    ) -> Tensor:
        """[targets, scores]: the scores of the `kept` simulated values, summed with the weights `influence`."""
        components = self.components.of(unit, values, generator(self.mechanism.dataset.seed, "ranks"))[:, kept]
        features = self._features({name: column[kept] for name, column in predictors.items()}, len(kept))
        parts = [(influence * part) @ features[:width].T for part, width in zip(components, self.widths, strict=True)]
        return torch.cat([influence[:, :0], *parts], 1).double()

    def correction(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """From [measures, scores] to each row's influence [measures, rows], and loadings [measures, directions] for
        Normal noise that the replicates get besides.

        The noise redraws the prior, so that what the rows leave open comes out wide. And where the rows' influence
        varies less than the fit says it should, as when a rare event happens not to occur, it makes up the difference.
        """
        variances, directions = torch.linalg.eigh(self.information)
        variances = variances.clamp(min=0)
        penalised = (directions * variances) @ directions.T + self.precision.diag()
        coefficients = torch.linalg.solve(penalised, gradient.T).T
        influence, spread = self._influence(coefficients), coefficients @ directions * variances.sqrt()
        observed = (influence.square() / self.mechanism.dataset.count[self.mechanism.rows]).sum(1)
        shortfall = (1 - observed / spread.square().sum(1)).nan_to_num(0).clamp(min=0).sqrt()
        return influence, torch.cat([coefficients * self.precision.sqrt(), spread * shortfall[:, None]], 1)

    def _influence(self, coefficients: Tensor) -> Tensor:
        """From [targets, scores] to [targets, rows]: each row's scores times these, with its weight."""
        total = coefficients.new_zeros(len(coefficients), len(self.mechanism.rows))
        for chunk in self.components.held_out:
            features = self._features_in(chunk.places)
            for component, part in zip(chunk.components, coefficients.float().split(self.widths, 1), strict=True):
                total[:, chunk.places] += (part @ features[: part.shape[1]]) * (chunk.weight * component)
        return total

    def outside(self, predictors: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each predictor, where it is beyond all of its values in the rows."""
        columns = zip(self._names, self.features.columns, strict=True)
        return {name: (predictors[name] < column.low) | (predictors[name] > column.high) for name, column in columns}

    def in_tails(self, predictors: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each predictor that is a number, where it is beyond all but a few of its values in the rows."""
        return {name: (predictors[name] < low) | (predictors[name] > high) for name, (low, high) in self._tails.items()}

    @cached_property
    def _tails(self) -> dict[str, Tensor]:
        weight = self.mechanism.dataset.weight[self.mechanism.rows]
        levels = weight.new_tensor([TAIL, 1 - TAIL])
        numbers = [name for name, column in zip(self._names, self.features.columns, strict=True) if column.is_number]
        return {name: quantiles(self.mechanism.cells(name), weight, levels) for name in numbers}

    @cached_property
    def _score_at_zero(self) -> Tensor:
        """[scores]: each one's total if the fit were a constant, to first order. It shows all that the node owes to
        each feature, and not only what the fit has missed."""
        total = self.information.new_zeros(len(self.information))
        for chunk in self.components.held_out:
            working = chunk.weight * (chunk.components + (chunk.covariance * chunk.natural).sum(1))
            features = self._features_in(chunk.places)
            total += torch.cat([features[:width] @ part for part, width in zip(working, self.widths, strict=True)])
        return total

    @cached_property
    def _fixed_effect(self) -> str | None:
        """The predictor that is a fixed effect. The features are then taken about each unit's mean."""
        graph = self.mechanism.study.graph
        return next((name for name in self.mechanism.key.predictors if name in panel_nodes(graph)), None)

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in self.mechanism.key.predictors if name != self._fixed_effect]

    @cached_property
    def _unit_means(self) -> tuple[Tensor, Tensor]:
        """The labels in ascending order, and the means of the features but the first, as [features - 1, labels]."""
        assert self._fixed_effect is not None
        labels, which = self.mechanism.cells(self._fixed_effect).unique(return_inverse=True)
        features = self.features([self.mechanism.cells(name) for name in self._names], len(which))
        return labels, group_sums(features[1:], which, len(labels), -1) / which.bincount()

    def _features(self, predictors: dict[str, Tensor], size: int) -> Tensor:
        features = self.features([predictors[name] for name in self._names], size)
        if self._fixed_effect:
            labels, means = self._unit_means
            unit = torch.searchsorted(labels, predictors[self._fixed_effect]).clamp(max=len(labels) - 1)
            features[1:] -= means[:, unit]
        return features

    def _features_in(self, places: Tensor) -> Tensor:
        values, rows = self.mechanism.dataset.values, self.mechanism.rows[places]
        return self._features({name: values[name][rows] for name in self.mechanism.key.predictors}, len(rows))


def _prior_variance(information: Tensor, score: Tensor, precision: Tensor, chosen: Tensor) -> Tensor:
    """The posterior mean of the variance of some coefficients, under a flat prior on their standard deviation (Gelman
    2006). The likelihood is Normal, with this information and score at 0. The others have the prior `precision`."""
    others = ~chosen
    across = information[chosen][:, others]
    penalised = information[others][:, others] + precision[others].diag()
    regression = torch.linalg.solve(penalised + 1e-6 * penalised.diag().diag(), across.T).T
    values, directions = torch.linalg.eigh(information[chosen][:, chosen] - regression @ across.T)
    squares = ((score[chosen] - regression @ score[others]) @ directions) ** 2
    scales = score.new_tensor(SCALES)[:, None]
    shrunk = 1 + scales**2 * values.clamp(min=0)
    log_likelihood = (squares * scales**2 / shrunk - shrunk.log()).sum(1) / 2
    return (log_likelihood + scales[:, 0].log()).softmax(0) @ scales[:, 0] ** 2
