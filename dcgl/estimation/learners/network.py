"""The network learners: multilayer perceptrons that are trained on what the linear fit leaves."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from dcgl.estimation.dataset import Dataset
from dcgl.estimation.learners.base import MAX_RECORDS, MAX_ROWS_BY_FOLD, Learner, LearningTask
from dcgl.estimation.learners.batched_networks import NetworkTask, TrainedNetworks
from dcgl.estimation.learners.expansion import BasisFit, Expansion
from dcgl.estimation.learners.mars import spline_bases
from dcgl.estimation.learners.training import train
from dcgl.estimation.neighbours import morans_i
from dcgl.model.options import Options
from dcgl.nn.bases.arms import NO_ARMS, Arms
from dcgl.nn.bases.network import Network
from dcgl.nn.sorting import ascending
from dcgl.parallel import Progress

# These are local heuristics, set by judgement.
MAX_NETWORK_ROWS_BY_FOLD = 20_000
"""With more records than this, one network serves all the folds."""
NONLINEARITY = 1.5
"""By how many standard errors an earlier candidate must beat the shrunk line for a network to be worth training."""
FEW_FEATURES, MAX_MORANS_Z = 4, 2.0
"""With so few features, nearest neighbours are near enough for Moran's I to show what a fit has missed."""
HIDDEN_RIDGE = 10.0
"""How many rows' worth of trust the last layer keeps in its trained weights, when it is fitted again on all rows."""
LARGE_WIDTH, LARGE_DEPTH, WIDTH_STEP = 96, 3, 16
"""A large network is at least so wide, and about twice the cube root of the records: 192 for a million."""
MAX_LARGE_RECORDS = 2**20
"""How many records a large network draws its minibatches from."""
MIN_LATE_GAIN = 0.01
"""The share of its deviance that a network must have lost late in training, for a large one to be tried."""


class Perceptron(Learner):
    """A network for each task, with an output layer for each arm if arms are named, or under `auto` seem to differ."""

    can_add_capacity = True
    shares_trunk = False

    def is_promising(self, task: LearningTask) -> bool:
        if not task.is_flexible_mean:
            return False
        regression = task.regression
        if task.high_capacity or regression.outputs > 1:
            return True
        linear_fit, *others = task.candidates
        gains = (regression.gain(fit.validation_raw, linear_fit.validation_raw, fit.validation) for fit in others)
        return any(gain > NONLINEARITY for gain in gains) and not _is_additive_model_adequate(task)

    def fit(self, tasks: Sequence[LearningTask], data: Dataset, progress: Progress) -> Iterator[BasisFit]:
        """On a long table, a network that seems too small is trained again at a size that grows with the rows."""
        fits = self._fit(tasks, data, progress, [task.high_capacity for task in tasks])
        places = [place for place, task in enumerate(tasks) if self._is_too_small(task, *fits[place])]
        larger = self._fit([tasks[place] for place in places], data, progress, [True] * len(places))
        for place, (candidate, trained) in zip(places, larger, strict=True):
            grown = replace(candidate, is_grown=True), trained
            fits[place] = min(fits[place], grown, key=lambda pair: pair[0].validation_deviance)
        return (candidate for candidate, _ in fits)

    def _fit(
        self, tasks: Sequence[LearningTask], data: Dataset, progress: Progress, large: list[bool]
    ) -> list[tuple[BasisFit, TrainedNetworks]]:
        """Trains a network for each task, a large one where `large` says so. A very long table is subsampled."""
        if not tasks:
            return []
        rows: Tensor | slice = slice(None)
        if len(data) > (most := MAX_LARGE_RECORDS if any(large) else MAX_RECORDS):
            rows = ascending(
                data.sample(reduce(torch.logical_or, (task.regression.weight > 0 for task in tasks)), most)
            )
            data = replace(data, values={}).subset(rows, data.count[:0, None])
        arms = [self._arms(task) for task in tasks]
        trained = train(list(map(partial(self._network_task, rows), tasks, arms, large)), data, progress)
        return list(zip(map(self._candidate, tasks, arms, trained), trained, strict=True))

    def _is_too_small(self, task: LearningTask, candidate: BasisFit, trained: TrainedNetworks) -> bool:
        """Whether it learned slowly, and yet leads the other candidates."""
        regression, options = task.regression, task.regression.task.options
        is_default = (options.width, options.depth) == (Options.width, Options.depth) and not self.shares_trunk
        may_grow = is_default and not (regression.task.high_capacity or regression.task.fixed_capacity)
        if not may_grow or len(regression.dataset) <= MAX_NETWORK_ROWS_BY_FOLD:
            return False
        leads = all(candidate.validation_deviance < other.validation_deviance for other in task.candidates)
        return leads and trained.late_gain >= MIN_LATE_GAIN

    def _arms(self, task: LearningTask) -> Arms:
        """The arms that get an output layer each. An earlier candidate's come first, since it allows for curves."""
        if arms := next((candidate.arms for candidate in task.candidates if candidate.arms), task.named_arms):
            return arms
        return task.interacting_arms if task.is_automatic and task.regression.outputs == 1 else NO_ARMS

    def _network_task(self, rows: Tensor | slice, task: LearningTask, arms: Arms, is_large: bool) -> NetworkTask:
        regression, options = task.regression, task.regression.task.options
        lines = task.linear_fit.starts[: 1 if len(regression.dataset) > MAX_NETWORK_ROWS_BY_FOLD else None]
        exact_features = regression.features_of(rows)
        features = exact_features.float()
        large_width = max(LARGE_WIDTH, WIDTH_STEP * round(len(features) ** (1 / 3) / 8))
        return NetworkTask(
            regression.task.name,
            regression.mask,
            features,
            pad(arms(features), (1, 0), value=1.0),
            regression.target[rows].float(),
            regression.weight[rows],
            (lines[..., :1] + lines[..., 1:] @ exact_features.T).mT.float(),
            regression.loss,
            max(options.width, large_width) if is_large else options.width,
            max(options.depth, LARGE_DEPTH) if is_large else options.depth,
            self.shares_trunk,
            options.seed,
            is_large,
        )

    def _candidate(self, task: LearningTask, arms: Arms, trained: TrainedNetworks) -> BasisFit:
        """The last hidden layer is the basis, and the output layers are its coefficients."""
        regression, linear = task.regression, 1 + task.regression.feature_count
        by_head = torch.cat([trained.bias, trained.skip, trained.output], 1).unflatten(2, (1 + len(arms), -1))
        last_layers = by_head.permute(0, 3, 2, 1).flatten(2)
        last_layers[..., :linear] += task.linear_fit.starts[: len(last_layers)]
        inputs = regression.features[task.validation[:MAX_ROWS_BY_FOLD]]
        expansions = []
        for fold, coefficients in enumerate(last_layers):
            basis = Network([layer[fold, None] for layer in trained.layers], arms)
            hidden_ridge = HIDDEN_RIDGE * (basis(inputs).var(0) + 1e-3)
            ridge = torch.cat([regression.ridge(linear), hidden_ridge])
            expansions.append(Expansion({basis: len(hidden_ridge)}, coefficients, ridge, coefficients))
        name = self.name if self.shares_trunk else "heads" if arms else "network"
        return task.candidate(name, expansions, trained.optimism, arms)


def _is_additive_model_adequate(task: LearningTask) -> bool:
    """Whether the spline terms are additive in a few features, and leave no pattern in the held-out residuals."""
    regression, rows = task.regression, task.validation
    if regression.feature_count > FEW_FEATURES or len(regression.dataset) > MAX_NETWORK_ROWS_BY_FOLD:
        return False
    if any(basis.is_interaction.any() for basis in spline_bases(task)):
        return False
    residuals = regression.loss.derivatives(task.leader.validation_raw, regression.target[rows])[0][:, 0]
    return morans_i(regression.features[rows], residuals)[1] < MAX_MORANS_Z


class MultiHeaded(Perceptron):
    """With an output layer for each level of the likeliest parent, as in TARNet (Shalit et al. 2017)."""

    def is_promising(self, task: LearningTask) -> bool:
        return False

    def _arms(self, task: LearningTask) -> Arms:
        if task.named_arms or not task.possible_arms:
            return task.named_arms
        if task.regression.outputs > 1:
            return list(task.possible_arms.values())[-1]
        return max(task.interactions, key=task.interactions.__getitem__)


class SharedTrunk(Perceptron):
    """The Graphical Conditioner of Deep Causal Graphs: one set of hidden layers for all nodes, with masked inputs."""

    can_add_capacity = False
    shares_trunk = True

    def is_promising(self, task: LearningTask) -> bool:
        return False
