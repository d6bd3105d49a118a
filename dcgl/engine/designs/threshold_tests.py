"""The tests of what a regression discontinuity assumes."""

from dataclasses import replace

import numpy as np

from dcgl.engine.designs.threshold_rows import ThresholdRows
from dcgl.identify.verdict import REJECTION_LEVEL
from dcgl.model.printer import show
from dcgl.planner.designs.limits import SideName
from dcgl.planner.designs.summary import DesignTest
from dcgl.stats.bunching import bunching_test
from dcgl.stats.discontinuity import Limits, jump_test, lack_of_fit_test, tie_test
from dcgl.stats.local_polynomial import Side
from dcgl.stats.multiplicity import holm


def tests_by_check(
    rows: ThresholdRows, sides: dict[SideName, Side], fitted: Limits
) -> dict[str, tuple[DesignTest, ...]]:
    """The tests that every answer makes, under the check that fails if one of them rejects."""
    return {
        "bunching": _bunching_tests(rows) if rows.at.is_comparable else (),
        "ties": _tie_tests(rows, sides, fitted),
        "shared-scores": _lack_of_fit_tests(rows, sides, fitted),
    }


def with_placebo_tests(made: tuple[DesignTest, ...], rows: ThresholdRows, level: float) -> tuple[DesignTest, ...]:
    """Adds a test for a jump in each covariate, and in which rows have their outcomes. Holm's method decides all."""
    at, tests = rows.at, list(made)
    columns = rows.features(at.unaffected, filled=False)
    columns[f"whether {', '.join(map(show, at.outcomes))} is missing"] = np.asarray(np.isnan(rows.outcomes).any(1))
    for name, column in columns.items():
        sides = [side.with_columns(column[side.records, None].astype(float)) for side in rows.sides.values()]
        sides = [side.where(~np.isnan(side.columns[:, 0])) for side in sides]
        if all(side.is_enough for side in sides) and np.ptp(np.concatenate([side.columns for side in sides])):
            jump, p_value = jump_test(sides)
            tests.append(DesignTest(f"no jump in {name} at {at.place}", p_value, False, jump))
    adjusted = zip(tests, holm([test.p_value for test in tests]), strict=True)
    return tuple(replace(test, rejected=p_value < 1 - level) for test, p_value in adjusted)


def _bunching_tests(rows: ThresholdRows) -> tuple[DesignTest, ...]:
    """The density is tested without the heaps, which would hide a jump in it or pass for one."""
    at = rows.at
    tests: list[tuple[str, float | None, float]] = []
    sides = [rows.heaps.levelled(side) for side in rows.sides.values()]
    if all(side.is_enough for side in sides) and (result := bunching_test(sides)):
        tests.append((f"no bunching at {at.place}", *result))
    nearest = [side.records[0] for side in rows.sides.values() if len(side.records)]
    if rows.heaps.mask[nearest].any():
        tests.append((f"no heap at {at.place}", None, float(rows.heaps.p_value[nearest].min())))
    return tuple(DesignTest(name, p_value, p_value < REJECTION_LEVEL, ratio) for name, ratio, p_value in tests)


def _tie_tests(rows: ThresholdRows, sides: dict[SideName, Side], fitted: Limits) -> tuple[DesignTest, ...]:
    """Rows at the threshold itself are misplaced if the rule has the wrong comparison, or the score was rounded."""
    tests = []
    for side, opposite in zip(sides.values(), fitted.corrected[::-1], strict=True) if len(sides) == 2 else ():
        is_tested = side.distance[0] <= rows.tolerance and not rows.heaps.mask[side.records[0]]
        if is_tested and (result := tie_test(side, opposite)):
            share, p_value = result
            name = f"rows at {rows.at.place} are like the rest of their side"
            tests.append(DesignTest(name, p_value, p_value < REJECTION_LEVEL, share))
    return tuple(tests)


def _lack_of_fit_tests(rows: ThresholdRows, sides: dict[SideName, Side], fitted: Limits) -> tuple[DesignTest, ...]:
    """A score that belongs to a group, such as a school, makes its rows dependent. Only a rejection is listed."""
    if rows.dataset.cluster is not None:
        return ()
    ordinary = [
        side.where(~rows.heaps.mask[side.records] & (side.distance > rows.tolerance)) for side in sides.values()
    ]
    statistic, p_value = lack_of_fit_test(ordinary, fitted.bandwidths.bias) or (1.0, 1.0)
    name = f"rows that share a score near {rows.at.place} are independent"
    return (DesignTest(name, p_value, True, statistic),) if p_value < REJECTION_LEVEL else ()
