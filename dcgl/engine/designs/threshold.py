"""Regression discontinuity: the limits at a threshold with their replicates, checks and picture."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dcgl.arrays import Floats
from dcgl.diagnostics import error
from dcgl.engine.checks import Checks, place
from dcgl.engine.designs.task import DesignTask
from dcgl.engine.designs.threshold_rows import ThresholdRows
from dcgl.engine.designs.threshold_tests import tests_by_check, with_placebo_tests
from dcgl.estimation.dataset import Dataset
from dcgl.estimation.store import FactorStore
from dcgl.model.dates import Date
from dcgl.model.printer import show
from dcgl.nn.seeds import generator, normal
from dcgl.planner.designs.limits import Discontinuity, Limit, SideName
from dcgl.planner.designs.summary import Curve, DesignSummary, Fact, Picture
from dcgl.stats.discontinuity import Limits, limits
from dcgl.stats.local_polynomial import MIN_ROWS, LocalFit, Side

# These are judgements.
FEW_ROWS = 20
"""With fewer rows in the bandwidth on a side, an answer is flagged."""
WIDE_GAP = 0.3
"""An answer is flagged if this share of the bandwidth lies between the threshold and the nearest row."""
MAX_GAP = 0.6
"""There is no answer if this share of the bandwidth lies between the threshold and the nearest row."""
BINS = 20
"""The most bins that a picture has on each side."""
SHOWN_BANDWIDTHS = 4
"""How many bandwidths a picture reaches to each side."""


@dataclass(frozen=True)
class ThresholdFit:
    """The limits of k outcomes at one threshold."""

    sides: tuple[str, ...]
    """The names of the sides that have rows enough."""
    value: Tensor
    """[sides, k]"""
    corrected: Tensor
    """[sides, k]: the `value` less its estimated bias."""
    errors: Tensor
    """[replicates, sides, k]: how far each replicate is from `corrected`."""
    failed: tuple[tuple[str, str], ...]
    """The checks that fail, each with its node."""
    summary: DesignSummary


def estimate(term: Limit, task: DesignTask) -> tuple[Tensor, Checks]:
    """The limit at each point of the sweep, as [members, points], with its checks."""
    store = task.store
    columns, checks = [], Checks()
    for index, limit in enumerate(task.at_each_point(term)):
        fit = store.once(("threshold", repr(limit.at)), partial(_fit, limit.at, store))
        if limit.side not in fit.sides:
            raise _rows_around(limit.at, store).too_few(limit.side)
        side, outcome = fit.sides.index(limit.side), limit.at.outcomes.index(limit.outcome)
        errors = fit.errors[:, side, outcome]
        columns.append(task.by_member((fit.corrected if limit.is_corrected else fit.value)[side, outcome], errors))
        place(checks, dict.fromkeys(fit.failed, errors.new_ones(1)), np.array([index]), task.points.size)
        is_tested = task.is_diagnosis and limit.at.is_comparable
        task.summaries.append(_diagnosed(limit.at, fit, store) if is_tested else fit.summary)
    return torch.stack(columns, 1), checks


def _rows_around(at: Discontinuity, store: FactorStore) -> ThresholdRows:
    store.require_rows(at.span, f"a local fit around {at.place}")
    return ThresholdRows(at, store)


def _fit(at: Discontinuity, store: FactorStore) -> ThresholdFit:
    rows = _rows_around(at, store)
    sides = {name: side for name, side in rows.with_outcomes().items() if side.is_enough}
    if not sides:
        raise rows.too_few("above")
    dataset = rows.dataset
    covariates = rows.features(rows.upstream.intersection(at.unaffected)) if at.is_comparable else {}
    fitted = limits([*sides.values()], covariates, rows.heaps.mask, dataset.units)
    bandwidth, failed = fitted.bandwidths.main, []
    facts: dict[str, Fact] = {"bandwidth": bandwidth}
    for name, side in sides.items():
        near = side.where(side.distance < bandwidth)
        facts[f"rows_{name}"] = round(near.count.sum())
        if near.distance[0] > MAX_GAP * bandwidth:
            message = f"no rows lie just {name} {at.place}: the nearest is {near.distance[0]:.4g} away"
            raise error("too-few-rows", at.span, message, "check the threshold, and what `where` leaves out")
        fails = {
            "threshold-gap": near.distance[0] > WIDE_GAP * bandwidth and not fitted.bandwidths.is_coarse,
            "threshold-rows": near.count.sum() < FEW_ROWS,
            "clusters": near.cluster is not None and len(np.unique(near.cluster)) < 3,
        }
        failed += [kind for kind, does_fail in fails.items() if does_fail]
    failed += ["coarse"] if fitted.bandwidths.is_coarse else []
    by_check = tests_by_check(rows, sides, fitted)
    failed += [kind for kind, tests in by_check.items() if any(test.rejected for test in tests)]
    tests = sum(by_check.values(), ())
    facts |= {"covariates": ", ".join(fitted.covariates)} if fitted.covariates else {}
    pictures = tuple(_picture(at, column, sides, fitted) for column in range(len(at.outcomes)))
    where: dict[str, Fact] = {"at": at.place}
    row = where | dict.fromkeys(("bandwidth", "rows_above", "rows_below", "covariates")) | facts
    summary = DesignSummary(Limit.method, where | facts, {"thresholds": (row,)}, tests, pictures)
    value, corrected = (torch.as_tensor(array, device=dataset.device) for array in (fitted.value, fitted.corrected))
    errors = _replicate_errors(fitted.influence, [*sides.values()], dataset).unflatten(1, value.shape)
    lacking = (errors.new_tensor(fitted.least_variance) - errors.var(0)).clamp(min=0)
    errors += lacking.sqrt() * normal(errors.shape, generator(dataset.seed, "rare events", at.place), errors)
    return ThresholdFit(tuple(sides), value, corrected, errors, tuple((kind, at.score) for kind in failed), summary)


def _replicate_errors(influence: list[Floats], sides: list[Side], dataset: Dataset) -> Tensor:
    """[replicates, estimates]: the influence values times the shared bootstrap weights, with their exact covariance.

    A few rows decide a limit, and exponential weights would skew it. Their cube roots are nearly Normal.
    """
    near = [side.records[: len(shares)] for side, shares in zip(sides, influence, strict=True)]
    records = torch.as_tensor(np.concatenate(near), device=dataset.device)
    parts = torch.as_tensor(np.concatenate(influence), device=dataset.device)
    covariance = dataset.covariance(parts, torch.ones_like(parts[:, 0]), records)
    covariance = torch.where(parts.any(0) & parts.any(0)[:, None], covariance, 0)
    scale = covariance.diagonal().sqrt()
    parts = (parts / scale).nan_to_num(0, 0, 0)
    drawn = ((1 + dataset.multipliers[:, records]).pow_(1 / 3).sub_(1) @ parts.float()).double()
    drawn -= drawn.mean(0)
    wanted = (covariance / scale / scale[:, None]).nan_to_num(0, 0, 0)
    return drawn @ _matrix_power(drawn.T @ drawn / (len(drawn) - 1), -0.5) @ _matrix_power(wanted, 0.5) * scale


def _matrix_power(matrix: Tensor, exponent: float) -> Tensor:
    """A power of a symmetric matrix, leaving out the directions in which it is 0 but for rounding."""
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * torch.where(values > 1e-10 * values.max(), values**exponent, 0) @ vectors.T


def _diagnosed(at: Discontinuity, fit: ThresholdFit, store: FactorStore) -> DesignSummary:
    """The summary with the further tests that `diagnose` makes."""

    def diagnose() -> DesignSummary:
        tests = with_placebo_tests(fit.summary.tests, ThresholdRows(at, store), store.options.level)
        return replace(fit.summary, tests=tests)

    return store.once(("threshold tests", repr(at), store.options.level), diagnose, saved=False)


def _picture(at: Discontinuity, column: int, sides: dict[SideName, Side], fitted: Limits) -> Picture:
    """Means in bins of about equally many rows, and the local lines. No bin splits a value or has only a few rows."""
    series, bandwidth = [], fitted.bandwidths.main
    for index, (name, side) in enumerate(sides.items()):
        sign, shown = 1 if name == "above" else -1, side.where(side.distance < SHOWN_BANDWIDTHS * bandwidth)
        before = (shown.count.cumsum() - shown.count)[shown.distance.searchsorted(shown.distance)]
        total = shown.count.sum()
        bins = (before * min(BINS, total // MIN_ROWS) / total).astype(np.intp)
        kept = np.bincount(bins, shown.count) >= MIN_ROWS / 2
        weight, distance, mean = (
            np.bincount(bins, shown.weight * values)[kept] for values in (1, shown.distance, shown.columns[:, column])
        )
        x, y = at.cutoff + sign * distance / weight, mean / weight
        series.append(Curve("binned means", tuple(x.tolist()), tuple(y.tolist()), "points"))
        start, slope = float(fitted.value[index, column]), float(LocalFit(side, 1, bandwidth).coefficient(1)[column])
        reach = min(bandwidth, float(side.distance[-1]))
        series.append(Curve("local fit", (float(at.cutoff), at.cutoff + sign * reach), (start, start + slope * reach)))
    among = f", where {', '.join(map(show, at.given))}" if at.given else ""
    return Picture(
        at.score + among, show(at.outcomes[column]), tuple(series), (float(at.cutoff),), isinstance(at.cutoff, Date)
    )
