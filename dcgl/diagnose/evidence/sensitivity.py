"""The bound on omitted-variable bias of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis (2021).

With α the estimand's Riesz representer and σ² the outcome's residual variance, a hidden confounder that explains a
share r of σ² and a share s of the true α's mean square adds a bias of at most √(σ² E[α²] r s / (1 − s)).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from math import copysign, exp, inf, log, sqrt

import numpy as np
import torch
from torch import Tensor

from dcgl.data.table import MAX_ONE_HOT_LEVELS
from dcgl.diagnose.evidence.arms import WeightedRows, covariates_of
from dcgl.model import terms as t
from dcgl.nn.seeds import generator, uniform
from dcgl.planner.results import Interval
from dcgl.report.evidence import Benchmark, Sensitivity
from dcgl.stats.bases import FEW_VALUES, Variable

# These are set by judgement.
MAX_RECORDS = 5000
"""If an arm has more records, a sample of them gives the benchmarks."""
MAX_DEGREE = 5
MAX_PRODUCTS = 66
ROWS_PER_FEATURE = 10
_RIDGE = 1e-7


@dataclass(frozen=True)
class BiasBound:
    """The parts of the bound. Tensors are [records]."""

    arms: Mapping[WeightedRows, float]
    """Each with the coefficient of its mean outcome in the contrast."""
    outcomes: Tensor
    residuals: Tensor

    @classmethod
    def of(cls, summands: Sequence[WeightedRows], slopes: Mapping[t.Measure, float]) -> "BiasBound | None":
        """None unless one regression of one outcome corrects them all. `slopes` are the measures' coefficients in
        the contrast that is bounded."""
        summands = [rows for rows in summands if slopes[rows.measure]]
        adjusted = [rows for rows in summands if rows.is_adjusted]
        stages = [len(rows.summand.influence.stages) for rows in adjusted]
        if set(stages) != {2} or any(rows.stage.ratios or not rows.shows_outcome for rows in adjusted):
            return None
        reference, arms = adjusted[0], {}
        residuals = torch.full_like(reference.outcomes, torch.nan)
        for rows in summands:
            multiple = _multiple(rows.outcomes, reference.outcomes, rows.is_member)
            if multiple is None and rows.is_adjusted:
                return None
            if multiple:
                arms[rows] = multiple * slopes[rows.measure]
            if multiple and rows.is_adjusted:
                residuals = residuals.where(residuals.isfinite(), rows.summand.residuals[rows.point] / multiple)
        bound = cls(arms, reference.outcomes, residuals)
        return bound if any(rows.treatments for rows in arms) and 0 < bound.scale < inf else None

    @cached_property
    def scale(self) -> float:
        """√(σ² E[α²]): the factor of the bound that the data determines."""
        weight = self._first.dataset.weight
        shares = torch.stack([slope * rows.shares for rows, slope in self.arms.items()]).sum(0)
        return sqrt(self._residual_variance * float(weight.sum() * (shares**2 / weight).sum()))

    def sensitivity(self, cause: str, outcome: str, value: float, interval: Interval, null: float) -> Sensitivity:
        """A positive ratio is worked on as its logarithm."""
        is_ratio = null == 1 and value > 0
        effect, low, high = (
            (log(number) if number > 0 else -inf) if is_ratio else number - null for number in (value, *interval)
        )
        scale = self.scale * effect / (value - 1) if is_ratio and effect else self.scale
        benchmarks = []
        for name, of_cause, of_outcome in self._covariate_shares():
            bias, times = _as_strong_as(of_cause, of_outcome, abs(effect) / scale)
            moved = None if bias is None else effect - copysign(bias * scale, effect)
            adjusted = None if moved is None else exp(min(moved, 700)) if is_ratio else moved + null
            benchmarks.append(Benchmark(name, of_cause, of_outcome, adjusted, times))
        benchmarks.sort(key=lambda benchmark: inf if benchmark.times is None else benchmark.times)
        robustness = _robustness(abs(effect) / scale), _robustness(max(low, -high, 0.0) / scale)
        return Sensitivity(cause, outcome, (*self._covariates,), value, interval, *robustness, (*benchmarks,), null)

    @property
    def _first(self) -> WeightedRows:
        return next(iter(self.arms))

    @cached_property
    def _covariates(self) -> list[str]:
        return covariates_of([*self.arms])

    @cached_property
    def _is_compared(self) -> Tensor:
        """No other row's outcome has any part in the bias."""
        return torch.stack([rows.is_member for rows in self.arms]).any(0) & self.residuals.isfinite()

    @cached_property
    def _residual_variance(self) -> float:
        weight = self._first.dataset.weight[self._is_compared]
        return float(weight @ self.residuals[self._is_compared] ** 2 / weight.sum())

    def _sample(self) -> tuple[Tensor, Tensor]:
        """Some records of each arm, and their weights. A record's chance grows with its weight in the arm."""
        dataset = self._first.dataset
        shares = torch.stack([rows.shares.abs() + rows.is_member / rows.is_member.sum() for rows in self.arms])
        chances = (MAX_RECORDS * shares.nan_to_num(0).amax(0) / 2).clamp(max=1) * self._is_compared
        if self._is_compared.sum() <= 2 * MAX_RECORDS:
            chances = self._is_compared.double()
        records = (uniform(chances.shape, generator(dataset.seed, "benchmarks"), chances) < chances).nonzero()[:, 0]
        return records, (dataset.weight / chances)[records]

    def _covariate_shares(self) -> list[tuple[str, float, float]]:
        """Each covariate, with its share of the representer's mean square and its partial R² with the outcome.

        To fit both models again without each would cost many times the answer. As a local heuristic, what the
        covariate alone explains is taken out of the fitted outcomes, and out of the logarithm of each arm's weights.
        """
        names, dataset = self._covariates, self._first.dataset
        if not names:
            return []
        records, weight = self._sample()
        treatments = list(dict.fromkeys(name for rows in self.arms for name in rows.treatments))
        parts = _UniqueParts(self._first, [*names, *treatments], records, weight)
        values = torch.stack([dataset.values[name][records] for name in treatments])
        cells = values.unique(dim=1, return_inverse=True)[1]
        cells = cells if cells.max() < FEW_VALUES else torch.zeros_like(cells)

        def unique_parts(target: Tensor, among: Tensor) -> Tensor:
            """[covariates, records]. Each of a few treatment levels has a regression of its own."""
            total = weight.new_zeros(len(names), len(records))
            for cell in cells[among].unique():
                total += parts.of(target, among & (cells == cell))[: len(names)]
            return total

        representers = weight.new_zeros(1 + len(names), len(records))
        for rows, slope in self.arms.items():
            weights = (rows.shares / dataset.weight)[records]
            without = weights.repeat(1 + len(names), 1)
            if rows.treatments:
                without[1:] *= (-unique_parts(weights.abs().log(), weights != 0)).exp()
            representers += slope * (without / (without @ weight)[:, None]).nan_to_num(0, 0, 0)
        whole, *rest = (representers**2 @ weight).tolist()

        fitted = (self.outcomes - self.residuals)[records]
        gains = (unique_parts(fitted, fitted.isfinite()) ** 2 @ weight / weight.sum()).tolist()
        # A kernel around the value that a node is given is no part of the propensity.
        fixed = {equality.node for rows in self.arms for equality in rows.stage.observed.equalities}
        return [
            (name, max(0.0, 1 - mean_square / whole), gain / (gain + self._residual_variance))
            for name, mean_square, gain in zip(names, rest, gains, strict=False)
            if len(parts.variables[name].distinct) > 1
            and not parts.has_many_levels(name)
            and name not in fixed
            and whole
        ]


@dataclass(frozen=True)
class _UniqueParts:
    """Regressions on some nodes, in some records: additive, but for the products of pairs if those are few."""

    rows: WeightedRows
    names: Sequence[str]
    records: Tensor
    weight: Tensor

    @cached_property
    def variables(self) -> dict[str, Variable]:
        dataset = self.rows.dataset
        shares = (self.weight / self.weight.sum()).cpu().numpy()
        return {
            name: Variable(
                dataset.values[name][self.records].nan_to_num(0).cpu().numpy(), shares, self._is_categorical(name)
            )
            for name in self.names
        }

    def has_many_levels(self, name: str) -> bool:
        return self._is_categorical(name) and len(self.variables[name].distinct) > MAX_ONE_HOT_LEVELS

    def of(self, target: Tensor, among: Tensor) -> Tensor:
        """[names, records]: how the fitted values change when each node is dropped; 0 outside the mask `among`."""
        weight = self.weight[among]
        room = float(self.rows.dataset.count[self.records][among].sum()) / ROWS_PER_FEATURE
        degree = int(np.clip(room / len(self.names), 1, MAX_DEGREE))
        blocks: dict[tuple[str, ...], Tensor] = {
            (name,): features[among] if self.variables[name].nominal else features[among, :degree]
            for name, features in self._features.items()
        }
        pairs = list(combinations([name for name in self.names if not self.variables[name].nominal], 2))
        if len(pairs) <= min(MAX_PRODUCTS, room):
            blocks |= {(a, b): blocks[a,][:, :1] * blocks[b,][:, :1] for a, b in pairs}
        shares = weight / weight.sum()
        design = torch.cat([*blocks.values()], 1)
        design -= shares @ design
        gram = design.T * shares @ design
        inverse = torch.linalg.inv(gram + _RIDGE * torch.eye(len(gram), dtype=gram.dtype, device=gram.device))
        coefficients = inverse @ (design.T @ (shares * target[among]))
        reads = [names for names, block in blocks.items() for _ in range(block.shape[1])]
        places = [[index for index, names in enumerate(reads) if name in names] for name in self.names]
        changes = [
            inverse[:, columns] @ torch.linalg.solve(inverse[columns][:, columns], coefficients[columns])
            for columns in places
        ]
        parts = target.new_zeros(len(self.names), len(self.records))
        parts[:, among] = torch.stack(changes) @ design.T
        return parts

    @cached_property
    def _features(self) -> dict[str, Tensor]:
        """Indicators of levels; or the value, then polynomials of its rank."""
        return {
            name: self.rows.dataset.weight.new_tensor(
                variable.indicators(MAX_ONE_HOT_LEVELS) if variable.nominal else variable.low_order(MAX_DEGREE)
            )
            for name, variable in self.variables.items()
        }

    def _is_categorical(self, name: str) -> bool:
        return self.rows.domain(name).is_categorical


def _multiple(outcomes: Tensor, reference: Tensor, among: Tensor) -> float | None:
    """k, if the outcomes are k times the reference in these records."""
    outcomes, reference = outcomes[among], reference[among]
    multiple = (outcomes @ reference / (reference @ reference)).nan_to_num(1)
    return float(multiple) if torch.allclose(outcomes, multiple * reference) else None


def _robustness(bias: float) -> float:
    """The robustness value: the share r of both whose bias, r / √(1 − r) in units of the scale, is this large."""
    return 2 * bias / (sqrt(bias**2 + 4) + bias)


def _as_strong_as(of_cause: float, of_outcome: float, effect: float) -> tuple[float | None, float | None]:
    """The bias from a confounder as strong as a covariate with these shares, and the multiple that erases the effect.

    Both the effect and the bias are in units of the scale. The confounder is unrelated to the covariates until the
    treatment is held fixed, as in Cinelli and Hazlett (2020).
    """
    if not (of_cause > _RIDGE and of_outcome > _RIDGE):
        return 0.0, None

    def bias(times: float) -> float:
        cause = times * of_cause / (1 - of_cause)
        induced = cause * of_cause / (1 - times * of_cause)
        outcome = (sqrt(times) + sqrt(induced)) ** 2 / (1 - induced) * of_outcome / (1 - of_outcome + 1e-300)
        return sqrt(min(outcome, 1.0) * cause / (1 - cause))

    from scipy.optimize import brentq

    # At this multiple the confounder would determine the cause.
    limit = (1 - 1e-9) * (1 - of_cause) / of_cause
    times = limit if bias(limit) <= effect else brentq(lambda multiple: bias(multiple) - effect, 0, limit)
    return bias(1) if limit > 1 else None, float(times)
